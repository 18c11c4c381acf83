/* The dense feed-forward block: down(silu(gate x) * up x). The engine thread. */
#include "engine/model/pass.h"

void ffn_forward(const struct pass *pass, const struct ffn *ffn)
{
    void *gated = pass->model->buffers.mixed;
    project_in(pass, gated, ffn->down.matrix.columns, &ffn->gate_up, EPILOGUE_SWIGLU);
    project_out(pass, gated, &ffn->down);
}
