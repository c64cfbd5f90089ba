// What the codec's kernels are given.

// Where a coordinate is in a code: `bits` from `shift` in the 32-bit word that starts at `byte`.
// `run` counts it and the fields that follow it in that word with as many bits.
typedef struct {
    int32_t byte, shift, bits, run;
} Field;

// As `Unpacking` in protocol.py.
typedef struct {
    const Field* fields;
    ptrdiff_t m, head;
    const float *levels, *spreads, *leads, *lengths;  // `lengths` may be NULL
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
