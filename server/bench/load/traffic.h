/* Runs many dialogues against the server at once, each starting when it is due and there is room. The main thread. */
#pragma once

#include "server/bench/load/dialogue.h"
#include "server/bench/load/tally.h"

struct traffic_plan {
    const char *label; /* of the progress bar */
    int first_dialogue, dialogues, turns;
    double rate; /* of a Poisson process, in dialogues a second; may be infinite */
};

/* A request that fails ends its dialogue and is tallied. False only if the client itself breaks. */
bool traffic_run(const struct dialogue_source *source, const struct traffic_plan *plan, struct tally *tally,
                 struct error *err);
