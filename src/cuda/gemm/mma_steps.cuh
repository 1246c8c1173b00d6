// A step of the mma.sync GEMM kernels: all THREADS copy its operands to shared memory, and each warp multiplies its
// part.
#pragma once

#include "primitives/split_float.cuh"

// A step has SLICES slices, which are LINE_BYTES of each line. A slice has UNITS of one instruction's depth.
template <typename T, int BYTES, int COUNT> struct StepShape {
    typedef T Operand;
    static constexpr int LINE_BYTES = BYTES, SLICES = COUNT, ELEMENT = sizeof(T), SLICE_DEPTH = BYTES / ELEMENT;
    static constexpr int DEPTH = SLICES * SLICE_DEPTH, UNITS = SLICE_DEPTH / FRAGMENT_DEPTH<T>;
};

typedef u32 Matrices[IS_SPLIT ? 2 : 1][4]; // 16 lines of one unit, as they lie in memory

template <> struct WordsOf<1> { typedef u8 Type; };

// A thread's COUNT copies to shared memory in one step. Where they cannot go on in the background, they wait in
// registers while the products of an earlier step are made.
template <int BYTES, int COUNT> struct Copies {
    typedef typename WordsOf<BYTES>::Type Piece;
    static constexpr bool ASYNC = HAS_ASYNC_COPY && BYTES >= 4;
    Piece held[COUNT];

    DEVICE void begin(int i, u32 offset, const char *from, bool valid) {
        if constexpr (ASYNC)
            copy_async<BYTES>(shared_address(dynamic_shared()) + offset, from, valid);
        else
            held[i] = valid ? *(const Piece *)from : Piece{};
    }
    DEVICE void end(int i, u32 offset) const {
        if constexpr (!ASYNC)
            *(Piece *)(dynamic_shared() + offset) = held[i];
    }
};

// One of some equal portions of a step's copies. A branch around them would keep them from mixing with the products.
struct Portion {
    int number = 0, count = 1;
    bool is_due = true;
    DEVICE int first(int copies) const { return copies * number / count; }
    DEVICE int end(int copies) const { return copies * (number + 1) / count; }
};

// Where an operand's elements lie in a step's part of shared memory, and how a warp reads them.
// If TRANSPOSED, a row of the tile holds one depth of PANEL lines.
template <typename Step, int LINES, bool TRANSPOSED = false> struct SharedLayout {
    static constexpr int PANEL = LINES % 64 == 0 ? 64 : LINES % 32 == 0 ? 32 : 16;

    static DEVICE u32 offset(u32 line, u32 depth) {
        if (TRANSPOSED)
            return swizzle<PANEL * 2>(((line / PANEL * Step::DEPTH + depth) * PANEL + line % PANEL) * 2);
        return swizzle<Step::LINE_BYTES>((depth / Step::SLICE_DEPTH * LINES + line) * Step::LINE_BYTES +
                                         depth % Step::SLICE_DEPTH * Step::ELEMENT);
    }

    // The same, some lines and depths further on. The swizzle repeats, which saves a register for each such place.
    static DEVICE u32 offset_on(u32 line, u32 depth, int lines, int depths) {
        if (TRANSPOSED ? lines % PANEL == 0 && depths % 8 == 0 : lines % 8 == 0 && depths == 0)
            return offset(line, depth) + offset(lines, depths);
        return offset(line + lines, depth + depths);
    }

    // Reads 16 lines, as mma() takes its `a`, or IS_B two of its `b`. An instruction's words must be neighbours, or
    // they would be copied for each.
    template <bool IS_B>
    static DEVICE void read(Matrices &matrices, u32 tile, u32 line, int block, u32 slice, int unit) {
        const u32 lane = threadIdx.x % 32, within = lane % 8;
        line += (IS_B ? lane / 16 : lane / 8 % 2) * 8 + (TRANSPOSED ? 0 : within);
        const u32 depth = slice * Step::SLICE_DEPTH + (IS_B ? lane / 8 % 2 : lane / 16) * (16 / Step::ELEMENT) +
                          (TRANSPOSED ? within : 0) + unit * FRAGMENT_DEPTH<typename Step::Operand>;
        UNROLLED_FOR (int i = 0; i <= IS_SPLIT; i++)
            load_matrices<TRANSPOSED>(matrices[i], tile + offset_on(line, depth + 8 * i, 16 * block, 0));
    }
};

// Source, from piece_define_locator, says where a piece of PIECE neighbours lies: successive lines if ACROSS, else
// successive depths. The steps of an Addend, if there is one, follow its own.
template <typename Step, typename Source, int LINES, bool WHOLE_TILES, typename Addend = void>
struct Loader : SharedLayout<Step, LINES, Source::ACROSS && Step::ELEMENT == 2> {
    static constexpr int PIECE = Source::PIECE, PIECES = LINES * Step::DEPTH / PIECE;
    static constexpr int MINE = (PIECES + THREADS - 1) / THREADS;
    Copies<PIECE * Step::ELEMENT, MINE> copies;

    static DEVICE u32 first(int i) { return (threadIdx.x + i * THREADS) * PIECE; }
    static DEVICE bool exists(int i) { return PIECES % THREADS == 0 || first(i) < PIECES * PIECE; }
    // Where the threads cover whole rows, a thread's pieces are a known number of them apart.
    static constexpr int ROW = Source::ACROSS ? LINES : Step::DEPTH;
    static constexpr int APART = THREADS * PIECE % ROW == 0 ? THREADS * PIECE / ROW : 0;
    static DEVICE u32 row_of(int i) { return APART ? first(0) / ROW + i * APART : first(i) / ROW; }
    static DEVICE u32 within_row(int i) { return first(APART ? 0 : i) % ROW; }
    static DEVICE u32 line_of(int i) { return Source::ACROSS ? within_row(i) : row_of(i); }
    static DEVICE u32 depth_of(int i) { return Source::ACROSS ? row_of(i) : within_row(i); }
    DEVICE u32 place_of(int i) const {
        if (!APART)
            return this->offset(line_of(i), depth_of(i));
        return this->offset_on(line_of(0), depth_of(0), Source::ACROSS ? 0 : i * APART, Source::ACROSS ? i * APART : 0);
    }

    // Beyond an edge, the address is not used.
    template <typename From>
    static DEVICE const char *find(const Args &args, Index batch, Index line, Index depth, bool &is_data) {
        Index index;
        From::locate(args, batch, line, depth, index, is_data);
        is_data &= From::DEPTH_DIVISOR % Step::DEPTH == 0 || depth < From::depth(args);
        return (const char *)((const typename Step::Operand *)args.ports[From::PORT] + index);
    }

    DEVICE void begin(const Args &args, Index batch, Index first_line, Index lines, Index step, u32 to,
                      Portion portion = {}) {
        UNROLLED_FOR (int i = portion.first(MINE); i < portion.end(MINE); i++) {
            const Index line = first_line + line_of(i), depth = step * Step::DEPTH + depth_of(i);
            bool is_data;
            const char *from = find<Source>(args, batch, line, depth, is_data);
            if constexpr (!is_type<Addend, void>) {
                if (step * Step::DEPTH >= Source::depth(args))
                    from = find<Addend>(args, batch, line, depth - Source::depth(args), is_data);
            }
            if (exists(i) && portion.is_due)
                copies.begin(i, to + place_of(i), from, is_data && (WHOLE_TILES || line < lines));
        }
    }

    DEVICE void end(u32 to) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.end(i, to + place_of(i));
    }
};

// Packed weights, whose slices lie in memory as they do in the step.
template <typename Step, int COLUMNS> struct WeightLoader : SharedLayout<Step, COLUMNS> {
    static constexpr u32 SLICE_BYTES = COLUMNS * Step::LINE_BYTES, BYTES = Step::SLICES * SLICE_BYTES;
    static constexpr int MINE = (BYTES / 16 + THREADS - 1) / THREADS;
    Copies<16, MINE> copies;

    static DEVICE u32 byte_of(int i) { return (threadIdx.x + i * THREADS) * 16; }
    static DEVICE bool exists(int i) { return BYTES / 16 % THREADS == 0 || byte_of(i) < BYTES; }

    // The first `slices` are `pitch` bytes apart, and the others are zeros.
    DEVICE void begin(const char *from, i64 pitch, Index slices, u32 to, Portion portion = {}) {
        UNROLLED_FOR (int i = portion.first(MINE); i < portion.end(MINE); i++) {
            const u32 slice = Step::SLICES > 1 ? byte_of(i) / SLICE_BYTES : 0;
            if (exists(i) && portion.is_due)
                copies.begin(i, to + byte_of(i), from + slice * (pitch - SLICE_BYTES) + byte_of(i),
                             slices == Step::SLICES || (Index)slice < slices);
        }
    }

    DEVICE void end(u32 to) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.end(i, to + byte_of(i));
    }
};

// A warp's operands for one instruction's depth: ROW_BLOCKS of 16 rows, and COLUMNS.
template <typename Step, int ROW_BLOCKS, int COLUMNS> struct Unit {
    typedef typename Step::Operand Operand;
    typedef u32 Fragment[FRAGMENT_WORDS<Operand>];
    Matrices a[ROW_BLOCKS], b[COLUMNS / 16];

    // The tiles are offsets in shared memory.
    template <typename LayoutA, typename LayoutB>
    DEVICE void read(u32 a_tile, u32 b_tile, u32 warp_row, u32 warp_column, u32 slice, int number) {
        const u32 base = shared_address(dynamic_shared());
        UNROLLED_FOR (int i = 0; i < ROW_BLOCKS; i++)
            LayoutA::template read<false>(a[i], base + a_tile, warp_row, i, slice, number);
        UNROLLED_FOR (int i = 0; i < COLUMNS / 16; i++)
            LayoutB::template read<true>(b[i], base + b_tile, warp_column, i, slice, number);
    }

    static DEVICE void make_fragment(Fragment &fragment, const Matrices &matrices, bool rounds) {
#if IS_SPLIT
        split_matrices(fragment, matrices[0], matrices[1]);
#else
        UNROLLED_FOR (int i = 0; i < 4; i++)
            fragment[i] = rounds && is_type<Operand, Tf32> ? round_to_tf32(matrices[0][i]) : matrices[0][i];
#endif
    }

    // Packed weights were rounded beforehand.
    template <bool IS_PACKED, typename Sum> DEVICE void multiply(Sum (&sums)[ROW_BLOCKS][COLUMNS / 2]) const {
        Fragment left[ROW_BLOCKS], right;
        UNROLLED_FOR (int block = 0; block < ROW_BLOCKS; block++)
            make_fragment(left[block], a[block], true);
        UNROLLED_FOR (int i = 0; i < COLUMNS / 8; i++) {
            if (i % 2 == 0)
                make_fragment(right, b[i / 2], !IS_PACKED);
            UNROLLED_FOR (int block = 0; block < ROW_BLOCKS; block++)
                multiply_fragments<Operand>(&sums[block][4 * i], left[block], right, i % 2);
        }
    }
};
