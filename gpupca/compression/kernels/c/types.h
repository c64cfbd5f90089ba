// What the codec's kernels are given. codebook.py and segment.py build it.

#include "native/c/rows.h"

typedef enum { COSINE, INNER_PRODUCT, L2 } Metric;

// Consecutive fields of one width. Their values go to slots, whole vectors at a time.
typedef struct {
    int32_t start, bits, count;  // the first is in bits
} Run;

// The part of a field that lies in one nibble of the code.
typedef struct {
    int32_t slot, nibble;
    float values[16];  // what it adds to the field's value
} Piece;

// A field that is in several pieces, whose sum is only near its value.
typedef struct {
    int32_t start, bits, errors;  // the last is where its table starts
} Split;

typedef struct {
    ptrdiff_t size, d, slots, clusters, run_count, piece_count, split_count;
    Metric metric;
    int head_bits[2];  // 0 for a field that it lacks
    int unit_step;     // an inner product is a cosine, for a length whose number is a multiple of it; or 0
    const Run* runs;
    const float *levels, *spreads;
    const void* axes;  // (slots + 1, d), the last being the lead's; doubles, or with clusters floats
    const double *centre, *leads, *lengths;  // the last two may be NULL
    const Piece* pieces;
    const Split* splits;
    const float* errors;         // of the sums of pieces, in units of a spread
    const float* worst_errors;   // (slots)
    const uint8_t* square_tables;  // for each nibble, a lower bound on its part of Σ value²
    const double* square_units;    // the step of those tables, and what they leave out
    // Each is from the centre, padded to CENTROID_PADDING values, and times its scale.
    const int16_t* centroids;
    const double *centroid_scales, *centroid_squares;
    const float* centroid_slots;  // (clusters, slots)
    // To rank the centroids roughly: four values of each in a word, four vectors of words at a time.
    const uint8_t* rough_centroids;
    const float* rank_terms;  // (4, clusters rounded up to PROBE_GROUP), as `rank_centroids` reads them
} Codebook;

// Codes sorted by cluster and turned, so that a vector holds one byte of a whole block of rows.
// With t from the query and the cluster, and S = Σ query·value over the slots, a row's cost is
// a constant + bias + weight·t − scale·S.
typedef struct {
    ptrdiff_t n, first_row;
    uint8_t* blocks;
    float *weights, *scales, *biases;  // the last is NULL but for L2
    float* errors;                     // for each block, the longest vector of a row's split errors
    const int32_t *starts, *rows;      // of each cluster; and of each code, or NULL if in order
} Segment;

typedef struct {
    const Segment* segments;
    ptrdiff_t segment_count, k, probes;  // the last is the fewest clusters to scan
    double margin;                       // as in `reach_of`; −∞ for no more than those
    const char* allowed;  // a byte for each of `allowed_count` rows, or NULL
    ptrdiff_t allowed_count;
} Search;

// The k lowest costs so far and their rows, with the worst first.
typedef struct {
    double* costs;
    int64_t* rows;
} Hits;

enum { CENTROID_PADDING = 32, PROBE_GROUP = 64, WIDEST_PERMUTED = 4 };

static inline ptrdiff_t round_up(ptrdiff_t count, ptrdiff_t unit) { return (count + unit - 1) / unit * unit; }

// The fields that share a vector of slots.
static inline int fields_a_vector(int bits, int lanes) { return bits <= WIDEST_PERMUTED && 32 / bits < lanes ? 32 / bits : lanes; }

static inline size_t scratch_bytes(const Codebook* book) {
    return (size_t)(32 * 64 + 8 * book->slots + 14 * (book->d + CENTROID_PADDING) + 161 * book->size + 16 * book->clusters);
}

// The kernels, for one instruction set.
typedef struct {
    int lanes;  // the floats in a vector
    void (*prepare)(const Codebook* book, const uint8_t* codes, const Segment* segment, ptrdiff_t first, ptrdiff_t stop,
                    int is_rough, char* scratch);
    int (*scan)(const Codebook* book, const Search* search, const double* point, Hits hits, char* scratch);
} CodeKernels;
