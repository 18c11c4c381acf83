/* `deltad bench serve`: a load generator for any OpenAI-compatible server. The main thread runs it. */
#pragma once

/* argv[0] is the subcommand's name. Returns the exit status. */
int load_main(int argc, char **argv);
