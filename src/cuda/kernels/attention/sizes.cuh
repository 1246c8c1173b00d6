// What every attention kernel makes of the prelude's sizes.
#pragma once

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// How many keys, from the first on, a query sees.
DEVICE Index keys_seen(const Args &args, Index query) {
    return IS_CAUSAL ? max((Index)0, min(query + CAUSAL_OFFSET + 1, (Index)KEYS)) : KEYS;
}

// Whether a row whose weights add up to `total` gives zeros, and not the NaN of 0 / 0.
template <typename T> DEVICE bool gives_zeros(const Args &args, T total) {
    return total == 0 && (ZERO_EMPTY_ROWS || KEYS == 0);
}
