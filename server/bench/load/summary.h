/* What `deltad bench serve` prints on standard output. `server` is NULL if it gave no metrics. The main thread. */
#pragma once

#include "server/bench/load/scrape.h"
#include "server/bench/load/tally.h"

void summary_print_table(const struct target *target, const struct tally *client, const struct scrape *server);
void summary_print_json(const struct target *target, const struct tally *client, const struct scrape *server);
