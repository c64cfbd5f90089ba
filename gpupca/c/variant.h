// Every kernel, for one instruction set. The including file defines KERNEL, NAME, LANES, SIMD and
// IS_SUPPORTED, and TARGET if the compiler must be told of more than it assumes.

#include "native/c/vectors.h"

#include "backends/cpu/c/sparse.h"
#include "backends/cpu/c/dense.h"
#include "backends/cpu/c/narrow.h"
#include "compression/kernels/c/scan.h"
#ifdef HAS_COVARIANCE
#include "backends/cpu/c/covariance.h"
#endif

static int is_supported(void) { return IS_SUPPORTED; }

const Variant KERNEL = {
    .name = NAME,
    .is_supported = is_supported,
    .sums.add_sparse_product = add_sparse_product,
    .sums.add_dense_product = add_dense_product,
    .sums.add_narrow_product = add_narrow_product,
#ifdef HAS_COVARIANCE
    .sums.triangle_size = triangle_size,
    .sums.scratch_size = scratch_size,
    .sums.add_rows = add_rows,
    .sums.unfold = unfold,
#endif
    .codes = {LANES, prepare, scan},
};
