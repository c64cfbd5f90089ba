// What the CPU backend's kernels are given.

#include "native/c/rows.h"

enum { TILE_ROWS = 256, MIN_COLUMNS = 16 };

// What a thread has summed so far. The caller owns the arrays, which start as zeros.
typedef struct {
    ptrdiff_t count;
    double* anchor;    // (d,), the first row
    double* offset;    // (d,), the mean less the anchor
    double* squares;   // (d,), the diagonal of the scatter
    double* triangle;  // the scatter, laid out by multiply.h; NULL to measure and not multiply
    const double* start;  // what the triangle is first set to, which stays as it is; or NULL
} Running;

typedef struct {
    // (d,), lower bounds on each column's scatter over the whole job; NULL to round nothing
    const double* scatter_floor;
    uint64_t first_row;  // of these rows in the whole job, which keeps tiles' dither apart
    // Threads that share a triangle all read the same rows, and each fills one of its parts.
    ptrdiff_t part, parts;
} Job;

// Compressed rows, or compressed columns: line r has entries starts[r] to starts[r + 1].
typedef struct {
    const int32_t *starts, *indices;
    const double* values;
    ptrdiff_t lines, entries;
} Sparse;

// Vectors are multiplied eight at once, which is a cache line for each column.
enum { WIDTH = 8, SPARSE_GROUP_ROWS = 8192 };

// For each row x with weight w: t = w (xV − centre), then out += xᵀt and total += t.
typedef struct {
    ptrdiff_t d;
    const double* weights;
    double *vectors, *out;  // (d, WIDTH)
    double *centre, *total;  // (WIDTH,)
} Product;

typedef struct {
    double scores[SPARSE_GROUP_ROWS][WIDTH];
    int32_t next[SPARSE_GROUP_ROWS];  // each row's first entry beyond the strips so far
} SparseScratch;

// The kernels, for one instruction set.
typedef struct {
    // Returns 0 if an index is out of range.
    int (*add_sparse_product)(const Sparse* rows, const Product* product, SparseScratch* scratch);
    void (*add_dense_product)(Rows rows, const double* shift, const Product* product);
    void (*add_narrow_product)(const float* rows, ptrdiff_t n, ptrdiff_t d, const float* shift, const float* vectors,
                               float* out);
    // The covariance. These are NULL where BLAS would do as well.
    ptrdiff_t (*triangle_size)(ptrdiff_t d);  // in doubles
    ptrdiff_t (*scratch_size)(ptrdiff_t d);   // in bytes
    // Returns the number of rows that were rounded.
    ptrdiff_t (*add_rows)(Rows rows, Job job, Running* running, char* scratch);
    // scatter = triangle, mirrored, + Σ gap·gapᵀ over `gap_count` rows of `gaps`
    void (*unfold)(const double* triangle, const double* gaps, ptrdiff_t gap_count, ptrdiff_t d,
                   double* scatter);
} SumKernels;
