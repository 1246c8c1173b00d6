#include "cuda/tactics.h"

#include "cuda/cuda.h"

void cuda_list_tactics(Device *device, Arena *arena) {
    const Tactic *const *families[] = {cuda_map_tactics,      cuda_product_tactics, cuda_attention_tactics,
                                       cuda_sequence_tactics, cuda_chain_tactics,   cuda_library_tactics};
    VEC(const Tactic *) tactics = {0};
    for (int i = 0; i < COUNT(families); i++)
        for (const Tactic *const *tactic = families[i]; *tactic; tactic++)
            VEC_PUSH(arena, &tactics, *tactic);
    device->tactics = tactics.items;
    device->n_tactics = tactics.count;
}
