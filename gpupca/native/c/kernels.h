// The kernels that have a variant for each instruction set. Each is written once, beside the feature
// that it serves, in the operations of vectors.h.
#ifndef GPUPCA_KERNELS_H
#define GPUPCA_KERNELS_H

#include <stddef.h>
#include <stdint.h>

typedef enum { FLOAT32, FLOAT16, BFLOAT16, UINT8, INT8, FLOAT64 } Format;

static inline ptrdiff_t value_size(Format format) {
    return format == FLOAT64 ? 8 : format == FLOAT32 ? 4 : format == UINT8 || format == INT8 ? 1 : 2;
}

// Columns are adjacent. Rows may be any number of bytes apart, and need no alignment.
typedef struct {
    const char* data;
    ptrdiff_t stride, n, d;
    Format format;
} Rows;

#include "backends/cpu/c/types.h"
#include "compression/kernels/c/types.h"

typedef struct {
    const char* name;
    int lanes;  // the floats in a vector
    int (*is_supported)(void);
    // Returns 0 if an index is out of range.
    int (*add_sparse_product)(const Sparse* rows, const Product* product, SparseScratch* scratch);
    void (*add_dense_product)(Rows rows, const double* shift, const Product* product);
    void (*add_narrow_product)(const float* rows, ptrdiff_t n, ptrdiff_t d, const float* shift, const float* vectors,
                               float* out);
    void (*prepare)(const Codebook* book, const uint8_t* codes, const Segment* segment, ptrdiff_t first, ptrdiff_t stop,
                    int is_rough, char* scratch);
    int (*scan)(const Codebook* book, const Search* search, const double* point, Hits hits, char* scratch);
    // The covariance. These are NULL where BLAS would do as well.
    ptrdiff_t (*triangle_size)(ptrdiff_t d);  // in doubles
    ptrdiff_t (*scratch_size)(ptrdiff_t d);   // in bytes
    // Returns the number of rows that were rounded.
    ptrdiff_t (*add_rows)(Rows rows, Job job, Running* running, char* scratch);
    // scatter = triangle, mirrored, + Σ gap·gapᵀ over `gap_count` rows of `gaps`
    void (*unfold)(const double* triangle, const double* gaps, ptrdiff_t gap_count, ptrdiff_t d,
                   double* scatter);
} Kernel;

extern const Kernel avx2_kernel, avx512_kernel, avx512_vnni_kernel, neon_kernel, plain_kernel;

// The fastest first.
#ifdef __x86_64__
#define KERNELS {&avx512_vnni_kernel, &avx512_kernel, &avx2_kernel, &plain_kernel}
#define HAS __builtin_cpu_supports  // which also asks whether the system saves the registers
#elif defined(__aarch64__)
#define KERNELS {&neon_kernel, &plain_kernel}
#else
#define KERNELS {&plain_kernel}
#endif

#endif
