/* `deltad serve`: from the command line to a running daemon and back. The main thread runs it. */
#pragma once

/* argv[0] is the command's name. Returns the exit status. */
int serve_main(int argc, char **argv);
/* `deltad plan`, which takes the same flags. */
int plan_main(int argc, char **argv);
