#include "fuse/chain_selection.h"

typedef VEC(ChainOffer *) Offers;

// What is known of one group that is a part of some chain.
typedef struct {
    Offers offers;
    bool is_taken;
} PartUse;

static int compare_gains(const void *left, const void *right) {
    const ChainOffer *a = left, *b = right;
    return a->gain_us != b->gain_us ? (a->gain_us > b->gain_us ? -1 : 1) : a->number - b->number;
}

static int compare_offers(const void *left, const void *right) {
    return compare_gains(*(ChainOffer *const *)left, *(ChainOffer *const *)right);
}

static PartUse *use_of(const Table *uses, const ChainOffer *offer, int part) {
    return table_get(uses, (const void *)&offer->group->parts[part], sizeof(Group *));
}

static Table *list_uses(Arena *arena, ChainOffer *offers, int count) {
    Table *uses = table_create(arena);
    for (ChainOffer *offer = offers; offer < offers + count; offer++)
        for (int i = 0; i < offer->group->n_parts; i++) {
            if (!use_of(uses, offer, i))
                table_put(uses, (const void *)&offer->group->parts[i], sizeof(Group *), NEW(arena, PartUse));
            VEC_PUSH(arena, &use_of(uses, offer, i)->offers, offer);
        }
    return uses;
}

static void set_chosen(const Table *uses, ChainOffer *offer, bool is_chosen) {
    offer->is_chosen = is_chosen;
    for (int i = 0; i < offer->group->n_parts; i++)
        use_of(uses, offer, i)->is_taken = is_chosen;
}

static bool choose_if_free(const Table *uses, ChainOffer *offer) {
    for (int i = 0; i < offer->group->n_parts; i++)
        if (use_of(uses, offer, i)->is_taken)
            return false;
    set_chosen(uses, offer, true);
    return true;
}

// Puts the best of the chains that overlap it in a chosen one's place, if those gain more.
static void try_without(const Table *uses, ChainOffer *chosen) {
    Arena *scratch = arena_scratch();
    Offers others = {0}, instead = {0};
    for (int i = 0; i < chosen->group->n_parts; i++) {
        const Offers *sharers = &use_of(uses, chosen, i)->offers;
        for (int j = 0; j < sharers->count; j++)
            if (sharers->items[j] != chosen)
                VEC_PUSH(scratch, &others, sharers->items[j]);
    }
    if (others.count)
        qsort((void *)others.items, (size_t)others.count, sizeof(ChainOffer *), compare_offers);
    set_chosen(uses, chosen, false);
    double gain_us = 0;
    for (int i = 0; i < others.count; i++)
        if (choose_if_free(uses, others.items[i])) {
            VEC_PUSH(scratch, &instead, others.items[i]);
            gain_us += others.items[i]->gain_us;
        }
    if (gain_us <= chosen->gain_us) {
        for (int i = 0; i < instead.count; i++)
            set_chosen(uses, instead.items[i], false);
        set_chosen(uses, chosen, true);
    }
    arena_destroy(scratch);
}

void chains_adopt_best(ChainOffer *offers, int count, bool exchanges) {
    if (count)
        qsort(offers, (size_t)count, sizeof *offers, compare_gains);
    while (count && offers[count - 1].gain_us <= 0)
        count--;
    Arena *scratch = arena_scratch();
    const Table *uses = list_uses(scratch, offers, count);
    for (int i = 0; i < count; i++)
        choose_if_free(uses, &offers[i]);
    for (int i = 0; i < count && exchanges; i++)
        if (offers[i].is_chosen)
            try_without(uses, &offers[i]);
    // A chosen chain may find no place in the order of the layers, which leaves its parts to the others.
    for (int is_chosen = 1; is_chosen >= 0; is_chosen--)
        for (int i = 0; i < count; i++)
            if (offers[i].is_chosen == is_chosen)
                schedule_adopt(offers[i].schedule, offers[i].group);
    arena_destroy(scratch);
}
