// Choosing among chains that overlap.
#include "check.h"

#include "cpu/cpu.h"
#include "fuse/chain_selection.h"
#include "ir/build.h"

enum { LAYERS = 4, CHAINS = LAYERS - 1 };

// Offers each pair of neighbours in a line of products. Returns how many layers are left.
static int layers_left(const double gains[CHAINS], bool exchanges) {
    Graph *g = model_create(arena_scratch(), NULL, cpu_evaluate, 1)->main;
    const Shape square = SHAPE(dim_of(8), dim_of(8));
    Node *x = build_input(g, KILN_FLOAT32, &square);
    for (int i = 0; i < LAYERS; i++)
        x = build_matmul(g, x, build_input(g, KILN_FLOAT32, &square));
    VEC_PUSH(g->model->arena, &g->outputs, x);
    Schedule *schedule = schedule_create(g, FUSE_FOR_THREADS);
    CHECK(schedule->groups.count == LAYERS);
    ChainOffer offers[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        offers[i] = (ChainOffer){schedule, schedule_chain(schedule, schedule->groups.items + i, 2), i, gains[i]};
    chains_adopt_best(offers, CHAINS, exchanges);
    return schedule->groups.count;
}

static void one_gives_way_to_two_that_gain_more(void) {
    CHECK(layers_left((double[]){3, 5, 3}, true) == 2);
    CHECK(layers_left((double[]){3, 5, 3}, false) == 3);
    CHECK(layers_left((double[]){2, 5, 2}, true) == 3);
}

static void a_chain_without_gain_is_left(void) {
    CHECK(layers_left((double[]){1, 0, 0}, true) == 3);
    CHECK(layers_left((double[]){0, 0, 0}, true) == LAYERS);
}

int main(void) {
    RUN(one_gives_way_to_two_that_gain_more);
    RUN(a_chain_without_gain_is_left);
    return 0;
}
