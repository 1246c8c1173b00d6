#include "cuda/conv/conv_chains.h"

#include "cuda/tactics.h"

const Tactic *const cuda_chain_tactics[] = {&cuda_gate_tactic, &cuda_halo_tactic, &cuda_stack_tactic, NULL};

bool can_write(void (*write)(Arena *arena, const void *argument), const void *argument) {
    kiln_status status;
    CATCH(status, write(arena_scratch(), argument));
    if (kiln_status_code(status) == KILN_OUT_OF_MEMORY)
        fail_with(status);
    const bool succeeded = !status;
    kiln_status_free(status);
    return succeeded;
}

const Node *part_output(const Group *chain, const Group *part) {
    return chain_node(chain, part, part->ports[part->n_inputs].node);
}
