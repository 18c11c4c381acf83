/* resolve MODEL [--without-weights]: prints the model's folder. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/log.h"
#include "server/hub/hub.h"

int main(int argc, char **argv)
{
    struct error err = {.message = "usage: resolve MODEL [--without-weights]"};
    char *folder = argc > 1 ? hub_resolve(argv[1], argc > 2 ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL, &err) : NULL;
    if (!folder) {
        log_error("%s", err.message);
        return EXIT_FAILURE;
    }
    puts(folder);
    free(folder);
    return EXIT_SUCCESS;
}
