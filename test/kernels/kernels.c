/* The program that checks a back end against the CPU's, or times it. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/kernels/narrow.h"
#include "test/kernels/suite.h"

static const char usage[] = "usage: kernels [check|time] [options] [part of a name[,another...]]\n"
                            "  --small             only the small cases, which reach every kernel\n"
                            "  --portable          the kernels that every card can run\n"
                            "  --unguarded         no guards around buffers, so that a sanitizer sees their edges\n"
                            "  --deadline SECONDS  give up on a case after this long\n"
                            "  --backend WHICH     cpu, narrow (the CPU with BF16 activations) or a library's path;\n"
                            "                      by default, the build's " CUDA_LIBRARY "\n";

static void choose_backend(struct suite *suite, const char *name)
{
    static struct ops narrow;
    narrow = narrow_ops();
    suite->ops = strcmp(name, cpu_ops.name) == 0 ? &cpu_ops : strcmp(name, narrow.name) == 0 ? &narrow : NULL;
    suite->library = name;
}

static bool parse_arguments(struct suite *suite, int argc, char **argv)
{
    static const struct option options[] = {
        {"small", no_argument, NULL, 's'},         {"portable", no_argument, NULL, 'p'},
        {"unguarded", no_argument, NULL, 'u'},     {"deadline", required_argument, NULL, 'd'},
        {"backend", required_argument, NULL, 'b'}, {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 's')
            suite->small_only = true;
        else if (option == 'p')
            suite->portable = true;
        else if (option == 'u')
            suite->unguarded = true;
        else if (option == 'd')
            suite->deadline_seconds = strtoul(optarg, NULL, 10);
        else if (option == 'b')
            choose_backend(suite, optarg);
        else
            return false;
    }
    if (optind < argc && (strcmp(argv[optind], "check") == 0 || strcmp(argv[optind], "time") == 0))
        suite->timing = strcmp(argv[optind++], "time") == 0;
    if (optind < argc)
        suite->filter = argv[optind++];
    return optind == argc;
}

int main(int argc, char **argv)
{
    struct suite suite = {0};
    if (!parse_arguments(&suite, argc, argv)) {
        fputs(usage, stderr);
        return EXIT_FAILURE;
    }
    struct suite_result result = suite_run(&suite);
    return result.passed > 0 && result.failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
