/* The CPU back end dressed as a GPU: activations, KV entries and matrices are BF16. It lets the cases be rehearsed, and
 * shows how much of each tolerance those roundings alone use. */
#pragma once

#include "kernels/ops.h"

struct ops narrow_ops(void);
