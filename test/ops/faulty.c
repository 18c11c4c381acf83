/* Linked into the daemon so that a test can break its engine. After SIGUSR1 the next step reports a device error. After
 * SIGUSR2 the engine's thread stands still in its next step, whatever the deadline, until a second one. */
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "engine/engine_start.h"

enum { FROZEN_POLL_MICROSECONDS = 1000 };

typedef struct engine *starter(const struct engine_setup *, struct error *);

/* The linker's --wrap goes by these names. */
starter real_start __asm__("__real_engine_start");
starter faulty_start __asm__("__wrap_engine_start");

static struct executor sound;
static atomic_int broken, frozen;

static void on_signal(int number)
{
    atomic_fetch_xor(number == SIGUSR1 ? &broken : &frozen, 1);
}

static bool collect(struct executor *executor, double deadline, struct step_result *result, struct error *err)
{
    while (atomic_load(&frozen))
        usleep(FROZEN_POLL_MICROSECONDS);
    if (atomic_load(&broken))
        return error_set(err, ERROR_DEVICE, "an injected fault");
    return sound.collect(executor, deadline, result, err);
}

struct engine *faulty_start(const struct engine_setup *setup, struct error *err)
{
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGUSR2, &action, NULL);
    sound = *setup->executor;
    setup->executor->collect = collect;
    return real_start(setup, err);
}
