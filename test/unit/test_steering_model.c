/* Steering through the whole engine on the test model, with its tokenizer and a grammar: on the CPU, and on a
 * stand-in for a GPU that pipelines steps and replays graphs. */
#include "test/unit/support/queued_device.h"
#include "test/unit/support/steered_runs.h"

#include <criterion/criterion.h>

TestSuite(steering_model, .timeout = 300);

Test(steering_model, every_request_of_a_mixed_batch_obeys_its_own_steering)
{
    check_steering_is_obeyed(queued_ops());
}

Test(steering_model, batching_pipelining_and_cache_hits_change_no_bit)
{
    check_steering_is_invariant(&cpu_ops, queued_ops());
}
