// The interface of the kernels that have a variant for each instruction set. docs/cpu.md has the methods.
//
// For a covariance, rows are taken a tile at a time. A tile is measured (measure.h), centred and
// packed into slabs (pack.h), and the slabs' products are added to a float64 triangle (multiply.h).
// scan.h searches codes. All are written once, and compiled by avx2.c, avx512.c and avx512_vnni.c.
#ifndef GPUPCA_KERNELS_H
#define GPUPCA_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_KERNELS
#endif

enum { TILE_ROWS = 256, MIN_COLUMNS = 16 };

typedef enum { FLOAT32, FLOAT16, BFLOAT16, UINT8, INT8 } Format;

static inline ptrdiff_t value_size(Format format) {
    return format == FLOAT32 ? 4 : format == UINT8 || format == INT8 ? 1 : 2;
}

// Columns are adjacent. Rows may be any number of bytes apart, and need no alignment.
typedef struct {
    const char* data;
    ptrdiff_t stride, n, d;
    Format format;
} Rows;

// What a thread has summed so far. The caller owns the arrays, which start as zeros.
typedef struct {
    ptrdiff_t count;
    double* anchor;    // (d,), the first row
    double* offset;    // (d,), the mean less the anchor
    double* squares;   // (d,), the diagonal of the scatter
    double* triangle;  // the scatter, laid out by multiply.h; NULL to measure and not multiply
} Running;

typedef struct {
    // (d,), lower bounds on each column's scatter over the whole job; NULL to round nothing
    const double* least_squares;
    uint64_t first_row;  // of these rows in the whole job, which keeps tiles' dither apart
    // Threads that share a triangle all read the same rows, and each fills one of its parts.
    ptrdiff_t part, parts;
} Job;

// Where a coordinate is in a code: `bits` from `shift` in the 32-bit word that starts at `byte`.
// `run` counts it and the fields that follow it in that word with as many bits.
typedef struct {
    int32_t byte, shift, bits, run;
} Field;

// As `Unpacking` in protocol.py.
typedef struct {
    const Field* fields;
    ptrdiff_t m, head;
    const float *levels, *spreads, *along, *across;  // `across` may be NULL
} Layout;

typedef struct {
    Layout layout;
    const float* queries;  // (count, m), along the axes
    ptrdiff_t count, k, first_row;
    int is_l2;
    const char* allowed;  // a byte for each row, or NULL
    float* costs;         // (count, k): each query's heap, which starts as infinities
    int64_t* rows;        // (count, k)
} Search;

enum { SCAN_SCRATCH_A_FIELD = 128 };  // bytes; and as many again for alignment

typedef struct {
    const char* name;
    ptrdiff_t (*triangle_size)(ptrdiff_t d);  // in doubles
    ptrdiff_t (*scratch_size)(ptrdiff_t d);   // in bytes
    // Returns the number of rows that were rounded.
    ptrdiff_t (*add_rows)(Rows rows, Job job, Running* running, char* scratch);
    // scatter = triangle, mirrored, + Σ gap·gapᵀ over `gap_count` rows of `gaps`
    void (*unfold)(const double* triangle, const double* gaps, ptrdiff_t gap_count, ptrdiff_t d,
                   double* scatter);
    void (*scan)(const Search* search, Rows codes, char* scratch);
} Kernel;

extern const Kernel avx2_kernel, avx512_kernel, avx512_vnni_kernel;

#endif
