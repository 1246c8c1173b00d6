#include "cpu/interpreter/column_shuffle.h"

static int most_picks(int lanes) { return (int)max_i64(2, lanes / 4); }

int column_shuffle_longest_step(int lanes) { return most_picks(lanes); }

size_t column_shuffle_size(int lanes, int64_t most_columns) {
    return sizeof(ColumnShuffle) + (size_t)(divide_up(most_columns, lanes) * most_picks(lanes)) * sizeof(ColumnPick);
}

// Takes the lowest of the `wanted` lanes' sources, and those that one load gets with it. Returns the other lanes.
static unsigned fill_pick(ColumnPick *pick, int lanes, const int64_t *sources, unsigned wanted) {
    pick->source = INT64_MAX;
    for (int lane = 0; lane < pick->columns; lane++)
        if (wanted >> lane & 1)
            pick->source = min_i64(pick->source, sources[lane]);
    memset(pick->lanes, -1, sizeof pick->lanes);
    int taken = 0;
    for (int lane = 0; lane < pick->columns; lane++) {
        if (!(wanted >> lane & 1) || sources[lane] - pick->source >= lanes)
            continue;
        pick->lanes[lane] = (int8_t)(sources[lane] - pick->source);
        pick->span = (uint8_t)max_i64(pick->span, sources[lane] - pick->source + 1);
        wanted &= ~(1U << lane);
        taken++;
    }
    pick->is_whole = taken == pick->columns;
    return wanted;
}

void column_shuffle_plan(ColumnShuffle *shuffle, int lanes, int64_t columns, int64_t step, const int64_t *scatter,
                         const int64_t *guard) {
    *shuffle = (ColumnShuffle){0};
    for (int64_t first = 0; first < columns; first += lanes) {
        const ColumnPick empty = {.column = (int32_t)first, .columns = (uint8_t)min_i64(lanes, columns - first)};
        int64_t sources[MAX_LANES];
        unsigned wanted = 0;
        for (int lane = 0; lane < empty.columns; lane++) {
            const int64_t column = first + lane;
            const bool holds = !guard || guard[column];
            sources[lane] = holds ? column * step + (scatter ? scatter[column] : 0) : 0;
            wanted |= (unsigned)holds << lane;
        }
        for (int n = 0; wanted; n++) {
            if (n == most_picks(lanes))
                return;
            ColumnPick *pick = &shuffle->picks[shuffle->count++];
            *pick = empty;
            wanted = fill_pick(pick, lanes, sources, wanted);
        }
    }
    shuffle->is_regular = true;
}
