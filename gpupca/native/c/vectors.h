// Vectors, and the operations on them that the kernels are written in. C's own operators work on
// them too. The header SIMD supplies the operations for one instruction set.

#include <math.h>
#include <string.h>

#ifdef TARGET
#define FUNCTION static __attribute__((target(TARGET)))
#else
#define FUNCTION static
#endif
#define APART FUNCTION __attribute__((noinline))  // for loops that want every register
// For functions whose constant arguments must fold away.
#define INLINE FUNCTION inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef double Doubles __attribute__((vector_size(4 * LANES), may_alias, aligned(8)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t Pairs __attribute__((vector_size(4 * LANES), may_alias));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), may_alias, aligned(1)));

enum { HALF = LANES / 2, LINE = 64 };  // the doubles in a vector; the bytes in a cache line

#include SIMD

INLINE ptrdiff_t at_most(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

INLINE Words count_from(uint32_t first) {
    Words counts = {0};
    for (uint32_t lane = 0; lane < LANES; ++lane) counts[lane] = first + lane;
    return counts;
}

INLINE Rows rows_from(Rows rows, ptrdiff_t first, ptrdiff_t most) {
    rows.n = at_most(most, rows.n - first);
    if (rows.n > 0) rows.data += first * rows.stride;
    return rows;
}
