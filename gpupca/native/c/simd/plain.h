// The vector operations in plain C, for any processor. The compiler vectorises what it can.

#define EACH_LANE(Type, count, value) \
    Type result = {0};                \
    for (int lane = 0; lane < (count); ++lane) result[lane] = (value); \
    return result

INLINE Floats load_floats(const void* at) {  // from any address
    Floats values;
    return memcpy(&values, at, sizeof values), values;
}

INLINE Floats all_floats(float value) { EACH_LANE(Floats, LANES, value); }
INLINE Doubles all_doubles(double value) { EACH_LANE(Doubles, HALF, value); }
INLINE Words all_words(uint32_t value) { EACH_LANE(Words, LANES, value); }

// a·b + c. It is rounded once, as on x86, unless the processor has no such instruction.
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
INLINE Floats fma_floats(Floats a, Floats b, Floats c) { EACH_LANE(Floats, LANES, fmaf(a[lane], b[lane], c[lane])); }
INLINE Doubles fma_doubles(Doubles a, Doubles b, Doubles c) { EACH_LANE(Doubles, HALF, fma(a[lane], b[lane], c[lane])); }
#else
INLINE Floats fma_floats(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Doubles fma_doubles(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

// These give `b` if either is NaN.
INLINE Floats min_floats(Floats a, Floats b) { EACH_LANE(Floats, LANES, a[lane] < b[lane] ? a[lane] : b[lane]); }
INLINE Floats max_floats(Floats a, Floats b) { EACH_LANE(Floats, LANES, a[lane] > b[lane] ? a[lane] : b[lane]); }
INLINE Floats sqrt_floats(Floats values) { EACH_LANE(Floats, LANES, sqrtf(values[lane])); }

INLINE Floats gather_floats(const float* table, Words places) { EACH_LANE(Floats, LANES, table[places[lane]]); }

#ifndef HAS_LOOK_UP
// In a table of 16 bytes.
INLINE Bytes look_up(const uint8_t* table, Bytes nibbles) { EACH_LANE(Bytes, 4 * LANES, table[nibbles[lane]]); }
#endif

// Only the low bits of each place count.
INLINE Floats permute_floats(Floats table, Words places) { EACH_LANE(Floats, LANES, table[places[lane] % LANES]); }

INLINE Words shift_right(Words words, Words bits) { return words >> bits; }

// The four uint8s in each word of `a`, times the four in `b`, from −63 to 63, added to `sums`.
INLINE Words add_quad_products(Words sums, Words a, Words b) {
    for (int byte = 0; byte < 4 * LANES; ++byte) sums[byte / 4] += (uint32_t)(((Bytes)a)[byte] * (int8_t)((Bytes)b)[byte]);
    return sums;
}

// A bit for each lane, from the lowest.
INLINE unsigned lanes_below(Floats values, float limit) {
    unsigned lanes = 0;
    for (int lane = 0; lane < LANES; ++lane) lanes |= (unsigned)(values[lane] < limit) << lane;
    return lanes;
}
