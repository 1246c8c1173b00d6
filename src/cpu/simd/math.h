// Functions of vectors. The coefficients are minimax fits; docs/cpu.md states each function's error.
#pragma once

INLINE Floats load_part(const float *from, int64_t count) { return load_bytes(from, count * 4); }
INLINE void store_part(float *to, Floats x, int64_t count) { store_bytes(to, x, count * 4); }
// These take any positive count.
INLINE Floats load_up_to(const float *from, int64_t count) {
    return count >= LANES ? load(from) : load_part(from, count);
}

INLINE void store_up_to(float *to, Floats x, int64_t count) {
    if (count >= LANES)
        store(to, x);
    else
        store_part(to, x, count);
}

INLINE Floats widen_bfloats(Shorts x) { return (Floats)(widen_shorts(x) << BFLOAT_SHIFT); }

INLINE Floats lane_numbers(void) {
    Floats numbers = {0};
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        numbers[lane] = (float)lane;
    return numbers;
}

// The first `count` floats, and then `fill`.
INLINE Floats load_filled(const float *from, int64_t count, float fill) {
    return choose(less(lane_numbers(), splat((float)count)), load_part(from, count), splat(fill));
}

INLINE Floats clamp(Floats x, float low, float high) { return at_most(splat(high), at_least(splat(low), x)); }

INLINE Floats vector_abs(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats vector_add(Floats a, Floats b) { return a + b; }
// The test for NaN is of `a`, so a running result is quicker as `b`.
INLINE Floats vector_min(Floats a, Floats b) { return choose(equal(a, a), at_most(a, b), a); }
INLINE Floats vector_max(Floats a, Floats b) { return choose(equal(a, a), at_least(a, b), a); }

// The highest power's coefficient comes first.
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
    Floats sum = splat(coefficients[0]);
    UNROLLED_FOR (int i = 1; i < count; i++)
        sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

static const float LN2_HIGH = 0.693359375F; // short, so that its multiples are exact
static const float LN2_LOW = -2.12194440e-4F;
static const float EXP_LOWEST = -87.3365F; // below it the result is subnormal, which processors are slow to make
static const float EXP_HIGHEST = 88.8F;    // the result is infinite by then

// Of x * scale, which is below 2^22.
INLINE Floats nearest_whole(Floats x, float scale) {
    const Floats whole_numbers_only = splat(0x1.8p23F);
    return multiply_add(x, splat(scale), whole_numbers_only) - whole_numbers_only;
}

// Adding this rounds a small float to a whole number n, and leaves the exponent of 2^n in its lowest bits.
static const float BIASED_WHOLE_NUMBERS = 0x1.8p23F + FLOAT_BIAS;

INLINE Floats exponent_as_power(Floats biased) { return (Floats)((Words)biased << FLOAT_FRACTION_BITS); }

// For x within half of log(2) from 0.
INLINE Floats exp_near_zero(Floats x) {
    static const float SERIES[] = {0.00138148318F, 0.00836870836F, 0.0416683831F, 0.166665207F, 0.499999935F, 1, 1};
    return polynomial(x, SERIES, COUNT(SERIES));
}

// For x within EXP_LOWEST .. EXP_HIGHEST.
INLINE Floats exp_in_range(Floats x) {
    Floats n = nearest_whole(x, (float)M_LOG2E);
    Floats rest = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x));
    return scale_by_power(exp_near_zero(rest), n);
}

INLINE Floats vector_exp(Floats x) {
    return choose(less(x, splat(EXP_LOWEST)), splat(0), exp_in_range(clamp(x, EXP_LOWEST, EXP_HIGHEST)));
}

INLINE Floats vector_log(Floats x) {
    static const float SERIES[] = {-0.0762345751F, 0.129042102F,  -0.132421186F, 0.141818145F, -0.166092007F,
                                   0.200019778F,   -0.250015772F, 0.333333256F,  -0.499999884F};
    Mask subnormal = less(x, splat(FLT_MIN));
    Words bits = (Words)choose(subnormal, x * (1 << FLOAT_FRACTION_BITS), x);
    // x = 2^exponent * (1 + rest), where 1 + rest is within a factor of the square root of 2 from 1.
    Ints exponent = (Ints)(bits - (Words)splat((float)M_SQRT1_2)) >> FLOAT_FRACTION_BITS;
    Floats rest = (Floats)(bits - ((Words)exponent << FLOAT_FRACTION_BITS)) - 1;
    Floats n = ints_to_floats(exponent) - choose(subnormal, splat(FLOAT_FRACTION_BITS), splat(0));
    Floats small = multiply_add(rest * rest, polynomial(rest, SERIES, COUNT(SERIES)), n * LN2_LOW);
    Floats y = multiply_add(n, splat(LN2_HIGH), small + rest);
    y = choose(less(x, splat(INFINITY)), y, x);
    return choose(less_equal(x, splat(0)), choose(equal(x, splat(0)), splat(-INFINITY), splat(NAN)), y);
}

// x P(x^2) / Q(x^2) up to `limit`, and exactly -1 or 1 beyond it.
INLINE Floats saturating_curve(Floats x, float limit, const float *above, const float *below, int count) {
    Floats square = x * x;
    Floats curve = x * polynomial(square, above, count) / polynomial(square, below, count);
    return clamp(choose(less(square, splat(limit * limit)), curve, x), -1, 1);
}

INLINE Floats vector_tanh(Floats x) {
    static const float ABOVE[] = {1.33546776e-08F, 2.06090964e-05F, 0.00349558909F, 0.133810265F, 1};
    static const float BELOW[] = {7.77656563e-07F, 0.000328563632F, 0.0258769859F, 0.467143421F, 1};
    const float limit = 9;
    return saturating_curve(x, limit, ABOVE, BELOW, COUNT(ABOVE));
}

INLINE Floats vector_erf(Floats x) {
    static const float ABOVE[] = {2.05008343e-06F, 0.000284883406F, 0.00376564394F,
                                  0.0527488066F,   0.190407085F,    1.12837915F};
    static const float BELOW[] = {3.80917109e-05F, 0.00116254219F, 0.0149692706F, 0.114109369F, 0.502076626F, 1};
    const float limit = 3.92F;
    return saturating_curve(x, limit, ABOVE, BELOW, COUNT(ABOVE));
}

// scale * sigmoid(x). Beside 1, a power of two may become 0 or infinite a little early, so it is made with one shift.
INLINE Floats scaled_sigmoid(Floats scale, Floats x) {
    x = clamp(x, -EXP_HIGHEST, -EXP_LOWEST);
    Floats biased = multiply_add(x, splat((float)-M_LOG2E), splat(BIASED_WHOLE_NUMBERS));
    Floats n = biased - BIASED_WHOLE_NUMBERS;
    Floats rest = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), -x));
    return scale / multiply_add(exp_near_zero(rest), exponent_as_power(biased), splat(1));
}

INLINE Floats vector_sigmoid(Floats x) { return scaled_sigmoid(splat(1), x); }
INLINE Floats vector_silu(Floats x) { return scaled_sigmoid(x, x); }

// max(x, 0) - |x| t, where t is the normal distribution's tail beyond |x|. Unlike 1 + erf, that does not cancel.
INLINE Floats vector_gelu(Floats x) {
    static const float LOG2_TAIL[] = {
        3.0980825e-05F, -0.000739935166F, 0.00795323524F, -0.0531745135F, -0.458970695F, -1.15113278F, -1};
    static const float POWER_OF_TWO[] = {0.00132647669F, 0.00967151177F, 0.055507336F, 0.240222421F, 0.693146978F, 1};
    const Floats limit = splat(6);
    Floats magnitude = vector_abs(at_most(limit, x)); // infinite for minus infinity alone, which gives NaN
    Floats size = at_most(limit, magnitude);
    Floats exponent = polynomial(size, LOG2_TAIL, COUNT(LOG2_TAIL));
    Floats biased = exponent + BIASED_WHOLE_NUMBERS;
    Floats rest = exponent - (biased - BIASED_WHOLE_NUMBERS);
    Floats scaled = magnitude * choose(less(size, limit), exponent_as_power(biased), splat(0));
    return multiply_add(-scaled, polynomial(rest, POWER_OF_TWO, COUNT(POWER_OF_TWO)), at_least(splat(0), x));
}

// (1 + tanh(u)) / 2 is sigmoid(2 u).
INLINE Floats vector_gelu_tanh(Floats x) {
    const float linear = (float)(M_2_SQRTPI * M_SQRT2);
    const float cubic = 0.044715F * linear;
    return scaled_sigmoid(x, x * multiply_add(x * x, splat(cubic), splat(linear)));
}

// ---- Across lanes ----

#if LANES == 4
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#elif LANES == 8
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

// Lane i of the result is x[lanes[i]].
INLINE Floats permute(Floats x, Ints lanes) {
#if defined(__clang__)
    Floats y = x;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        y[lane] = x[lanes[lane]];
    return y;
#else
    return __builtin_shuffle(x, lanes);
#endif
}

INLINE Floats interleave_low(Floats a, Floats b) { return SHUFFLE(a, b, LOW_HALVES); }
INLINE Floats interleave_high(Floats a, Floats b) { return SHUFFLE(a, b, HIGH_HALVES); }

INLINE float combine_lanes(Floats x, Floats (*combine)(Floats, Floats)) {
    UNROLLED_FOR (int width = LANES; width > 1; width /= 2)
        x = combine(interleave_low(x, x), interleave_high(x, x));
    return x[0];
}

INLINE void transpose_square(Floats rows[LANES]) {
    UNROLLED_FOR (int width = LANES; width > 1; width /= 2) {
        Floats mixed[LANES];
        UNROLLED_FOR (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = interleave_low(rows[i], rows[i + LANES / 2]);
            mixed[2 * i + 1] = interleave_high(rows[i], rows[i + LANES / 2]);
        }
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}
