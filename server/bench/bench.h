/* `deltad bench`: how close the engine comes to the limits of its device. The main thread runs it. */
#pragma once

/* argv[0] is the subcommand's name. Returns the exit status. */
int bench_main(int argc, char **argv);
