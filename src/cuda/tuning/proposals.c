#include "cuda/tuning/proposals.h"

#include <string.h>

void proposals_add_distinct(Proposals *proposals, Config config) {
    for (int i = 0; i < proposals->configs.count; i++)
        if (memcmp(proposals->configs.items[i].parameters, config.parameters, sizeof config.parameters) == 0)
            return;
    VEC_PUSH(proposals->arena, &proposals->configs, config);
}

void proposals_keep_best(Proposals *proposals, int first, int count) {
    Config *configs = proposals->configs.items;
    const int end = (int)min_i64(proposals->configs.count, first + count);
    for (int kept = first; kept < end; kept++) {
        int best = kept;
        for (int i = kept; i < proposals->configs.count; i++)
            best = configs[i].estimate_us < configs[best].estimate_us ? i : best;
        const Config displaced = configs[kept];
        configs[kept] = configs[best];
        configs[best] = displaced;
    }
    proposals->configs.count = end;
}
