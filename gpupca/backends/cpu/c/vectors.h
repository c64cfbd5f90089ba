// Vector types and loads. The including file defines LANES, TARGET and INTRINSIC first.

#include <immintrin.h>
#include <math.h>
#include <string.h>

#define FUNCTION static __attribute__((target(TARGET)))
#define APART FUNCTION __attribute__((noinline))  // for loops that want every register
// For functions whose constant arguments must fold away.
#define INLINE FUNCTION inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef double Doubles __attribute__((vector_size(4 * LANES), may_alias, aligned(8)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t Pairs __attribute__((vector_size(4 * LANES), may_alias));

enum { HALF = LANES / 2 };  // the doubles in a vector

#if LANES == 16
typedef __m512i Integers;
#define LOAD_HALVES(at) _mm256_loadu_si256((const void*)(at))
#define LOAD_BYTES(at) _mm_loadu_si128((const void*)(at))
#define HALF_OF(floats, half) _mm512_extractf32x8_ps(floats, half)
#else
typedef __m256i Integers;
#define LOAD_HALVES(at) _mm_loadu_si128((const void*)(at))
#define LOAD_BYTES(at) _mm_loadl_epi64((const void*)(at))
#define HALF_OF(floats, half) _mm256_extractf128_ps(floats, half)
#endif

#define FMA_FLOATS INTRINSIC(fmadd_ps)
#define FMA_DOUBLES INTRINSIC(fmadd_pd)
#define SPLAT INTRINSIC(set1_pd)

INLINE ptrdiff_t at_most(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

// LANES values of any format, each of which float32 holds exactly.
INLINE Floats load_values(const char* at, Format format) {
    switch (format) {
        case FLOAT16:
            return INTRINSIC(cvtph_ps)(LOAD_HALVES(at));
        case BFLOAT16:
            return (Floats)((Words)INTRINSIC(cvtepu16_epi32)(LOAD_HALVES(at)) << 16);
        case UINT8:
            return INTRINSIC(cvtepi32_ps)(INTRINSIC(cvtepu8_epi32)(LOAD_BYTES(at)));
        case INT8:
            return INTRINSIC(cvtepi32_ps)(INTRINSIC(cvtepi8_epi32)(LOAD_BYTES(at)));
        default:
            return INTRINSIC(loadu_ps)((const void*)at);
    }
}

// Runs `call` with `format` as a constant, so that each format gets a loop of its own.
#define CASE(constant, call) case constant: { const Format format = constant; call; } break
#define FOR_FLOAT_FORMATS(call) CASE(FLOAT32, call); CASE(FLOAT16, call); CASE(BFLOAT16, call)
#define FOR_BYTE_FORMATS(call) CASE(UINT8, call); CASE(INT8, call)

INLINE Doubles low_doubles(Floats values) { return INTRINSIC(cvtps_pd)(HALF_OF(values, 0)); }
INLINE Doubles high_doubles(Floats values) { return INTRINSIC(cvtps_pd)(HALF_OF(values, 1)); }

// The pair of rows in each word of `a`, times the pair in `b`, added to `sums`.
INLINE Words add_pair_products(Words sums, Words a, Words b) {
#ifdef HAS_VNNI
    return (Words)INTRINSIC(dpwssd_epi32)((Integers)sums, (Integers)a, (Integers)b);
#else
    return sums + (Words)INTRINSIC(madd_epi16)((Integers)a, (Integers)b);
#endif
}

// Columns are taken in panels of LANES. The last panel ends at column d, and so may repeat some
// columns of the one before it. That spares every loop a ragged edge.
INLINE ptrdiff_t panel_count(ptrdiff_t d) { return (d + LANES - 1) / LANES; }
INLINE ptrdiff_t first_column(ptrdiff_t panel, ptrdiff_t d) {
    return at_most(panel * LANES, d - LANES);
}

INLINE const char* value_at(Rows rows, Format format, ptrdiff_t row, ptrdiff_t panel) {
    return rows.data + row * rows.stride + first_column(panel, rows.d) * value_size(format);
}

INLINE Rows rows_from(Rows rows, ptrdiff_t first, ptrdiff_t most) {
    rows.n = at_most(most, rows.n - first);
    if (rows.n > 0) rows.data += first * rows.stride;
    return rows;
}
