/* Joins the engine to the model's runner, on the caller's thread. */
#include "engine/engine_start.h"
#include "engine/model/runner.h"

static void release_runner(void *runner)
{
    runner_close(runner);
}

struct engine *engine_open(const struct engine_options *options, struct error *err)
{
    struct runner *runner = runner_open(options, err);
    if (!runner)
        return NULL;
    struct engine_setup setup = {
        .executor = runner_executor(runner),
        .device = runner_device_name(runner),
        .step_timeout = options->step_timeout,
        .release = release_runner,
        .owner = runner,
    };
    return engine_start(&setup, err);
}
