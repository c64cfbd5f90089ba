// Every kernel, for one instruction set. The including file defines KERNEL, NAME, LANES, SIMD and
// IS_SUPPORTED, and TARGET if the compiler must be told of more than it assumes.

#include "vectors.h"

#include "backends/cpu/c/sparse.h"
#include "backends/cpu/c/dense.h"
#include "backends/cpu/c/narrow.h"
#include "compression/kernels/c/scan.h"
#ifdef HAS_COVARIANCE
#include "backends/cpu/c/covariance.h"
#endif

static int is_supported(void) { return IS_SUPPORTED; }

const Kernel KERNEL = {
    .name = NAME,
    .lanes = LANES,
    .is_supported = is_supported,
    .add_sparse_product = add_sparse_product,
    .add_dense_product = add_dense_product,
    .add_narrow_product = add_narrow_product,
    .prepare = prepare,
    .scan = scan,
#ifdef HAS_COVARIANCE
    .triangle_size = triangle_size,
    .scratch_size = scratch_size,
    .add_rows = add_rows,
    .unfold = unfold,
#endif
};
