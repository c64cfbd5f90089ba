// Coordinates to packed codes and back, as portable.py does them.
// A block is (LANES, ROWS) threads: a row for each y. Grid: (groups of ROWS rows).

#define LANES 32
#define ROWS 8
#define GRID_CELLS 4096
#define LEAST_SQUARED_LENGTH 1e-30

// The total of `part` over the lanes of a row. Every thread of the block must call this, once.
__device__ __forceinline__ Real row_total(Real part) {
    __shared__ Real parts[ROWS][LANES];
    parts[threadIdx.y][threadIdx.x] = part;
    __syncthreads();
    Real total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += parts[threadIdx.y][lane];
    return total;
}

// How many of the rising `edges`, of which there are under 4,096, are below `value`.
__device__ __forceinline__ unsigned edges_below(const Real* edges, long long count, Real value) {
    unsigned below = 0;
    for (int half = 2048; half; half /= 2)
        if (below + half <= count && edges[below + half - 1] < value) below += half;
    return below;
}

// `cells` is x times the grid's matrix. Field f has bits starts[f] to starts[f + 1], and
// first_fields[b] is the first that reaches byte b. For cosine, x gives the rows' lengths.
KERNEL pack(
    const Stored* __restrict__ x, long long ld, long long n, long long d, const Real* __restrict__ cells,
    const Real* __restrict__ bias,  // or null
    long long m, const int* __restrict__ starts, const int* __restrict__ first_fields,
    const unsigned char* __restrict__ nearest, const Real* __restrict__ lead_edges, long long edge_count,
    const Real* __restrict__ gain_weights, const Real* __restrict__ gain_edges,  // or null
    long long is_cosine, long long size, unsigned char* __restrict__ codes, bool* good) {
    const long long own = (long long)blockIdx.x * ROWS + threadIdx.y, row = at_most(own, n - 1);
    Real squares = 0;
    for (long long j = threadIdx.x; j < d && (is_cosine || !m); j += LANES) {
        const Real value = to_real(decode(x[row * ld + j]));
        squares += is_cosine ? value * value : value * 0;
    }
    const Real* coordinates = cells + row * m;
    for (long long f = 2 + threadIdx.x; gain_weights && f < m; f += LANES) {
        const Real value = (coordinates[f] + (bias ? bias[f] : 0)) * gain_weights[f];
        squares += value * value;
    }
    squares = row_total(squares);
    if (own >= n) return;

    Real lead = m ? coordinates[0] + (bias ? bias[0] : 0) : squares, factor = 1;
    bool fine = is_finite(lead);
    if (is_cosine) {  // normalising after the product touches fewer values
        fine = is_finite(squares) && squares >= (Real)(sizeof(Real) == 4 ? LEAST_SQUARED_LENGTH : 1e-290);
        const Real length = sqrt(squares);
        lead = -lead / length;
        const Real sine_squared = 1 - lead * lead;
        factor = 1 / (length * sqrt(sine_squared > (Real)1e-12 ? sine_squared : (Real)1e-12));
    }
    if (gain_weights) factor = 1 / (sqrt(squares) > gain_edges[0] ? sqrt(squares) : gain_edges[0]);
    if (!fine && good) *good = false;

    for (long long byte = threadIdx.x; byte < size; byte += LANES) {
        unsigned word = 0;  // with this byte as its third
        for (int f = first_fields[byte]; f < m && starts[f] < 8 * byte + 8; ++f) {
            unsigned field = 0;
            if (f == 0 && edge_count) {
                field = edges_below(lead_edges, edge_count, lead);
            } else if (f == 1 && gain_weights) {
                field = edges_below(gain_edges, 4095, sqrt(squares));
            } else {
                Real cell = (coordinates[f] + (bias ? bias[f] : 0)) * factor;
                cell = cell < GRID_CELLS / 2 - 1 ? cell : GRID_CELLS / 2 - 1;  // which drops NaN
                cell = cell > -GRID_CELLS / 2 ? cell : -GRID_CELLS / 2;
                field = nearest[(int)(cell + (Real)((starts[f + 1] - starts[f]) * GRID_CELLS + GRID_CELLS / 2))];
            }
            word |= field << (starts[f] - 8 * byte + 16);
        }
        codes[row * size + byte] = (unsigned char)(word >> 16);
    }
}

#ifdef INPUT_UINT8

__device__ __forceinline__ int field_of(const Stored* code, const int* starts, long long f) {
    const int start = starts[f], bits = starts[f + 1] - start;
    const int word = (int)code[start / 8] | (int)code[(start + bits - 1) / 8] << 8;
    return word >> start % 8 & ((1 << bits) - 1);
}

KERNEL unpack(
    const Stored* __restrict__ codes, long long ld, long long n, long long size, long long m, long long head,
    const int* __restrict__ starts, const Real* __restrict__ levels, const Real* __restrict__ spreads,
    const Real* __restrict__ leads,   // or null
    const Real* __restrict__ lengths,  // or null
    Real* __restrict__ out) {
    const long long own = (long long)blockIdx.x * ROWS + threadIdx.y;
    const Stored* code = codes + at_most(own, n - 1) * ld;
    Real squares = 0;
    for (long long f = threadIdx.x; f < m && own < n; f += LANES) {
        const int field = field_of(code, starts, f);
        if (f < head) {
            out[own * m + f] = f ? 0 : leads[field];
            continue;
        }
        const Real value = levels[field + (1 << (starts[f + 1] - starts[f]))] * spreads[f];
        out[own * m + f] = value;
        squares += value * value;
    }
    squares = row_total(squares);
    if (own >= n || !lengths) return;
    const Real least = (Real)LEAST_SQUARED_LENGTH;
    const Real factor = lengths[field_of(code, starts, head - 1)] / sqrt(squares > least ? squares : least);
    // Each thread scales only what it wrote itself.
    for (long long f = threadIdx.x ? threadIdx.x : LANES; f < m; f += LANES) out[own * m + f] *= factor;
}

#endif  // INPUT_UINT8
