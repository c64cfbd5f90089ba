// The sliced path: each tile of rows becomes int8 planes, whose products are exact.
// The launcher defines PLANES (1 or 2), and EXACT for input that is one byte already.

#define COLUMNS 128  // per block of (32, 8) threads, four to a thread
#define SLICE_ROWS 128
#define LIMIT (PLANES == 2 ? 32639 : 127)  // 32,767 would overflow the high plane
#define LARGEST_FLOAT_SCALE 0x1p100        // narrower columns are scaled in double

// The rows that a thread loads at a time: enough to keep loads in flight, too few to spill.
#ifdef ALIGNED
#define BATCH 8
#else
#define BATCH 4  // each row is four loads, with an address for each
#endif

// With fewer rows than this kept by a mask, rounding would have too few to average over.
#define FEW_ROWS 256

// What a mask keeps. The last block lists the first FEW_ROWS rows, and each other block counts a
// tile's. Grid: (tiles + 1).
KERNEL tally(
    const bool* __restrict__ mask, long long n, long long tile_rows, long long* __restrict__ counts,
    long long* __restrict__ listed) {
    __shared__ long long found[THREADS];
    const bool lists = blockIdx.x == gridDim.x - 1;
    const long long start = lists ? 0 : blockIdx.x * tile_rows, stop = lists ? n : at_most(start + tile_rows, n);
    const long long share = (stop - start + THREADS - 1) / THREADS;
    const long long first = start + threadIdx.x * share, end = at_most(first + share, stop);
    long long count = 0, rank = 0;
    for (long long row = first; row < end; ++row) count += mask[row];
    found[threadIdx.x] = count;
    __syncthreads();
    for (unsigned thread = 0; thread < threadIdx.x; ++thread) rank += found[thread];
    if (threadIdx.x == THREADS - 1) {
        counts[blockIdx.x] = rank + count;  // so the last is the total
        if (lists && rank + count == 0) listed[0] = 0;
    }
    for (long long row = first; lists && row < end && rank < FEW_ROWS; ++row)
        if (mask[row]) listed[rank++] = row;
}

__device__ __forceinline__ long long rows_of_tile(
    const long long* counts, long long tile, long long tile_rows, long long n) {
    return counts ? counts[tile] : at_most(tile_rows, n - tile * tile_rows);
}

#ifndef EXACT

// Orders floats as integers, and is its own inverse. Float comparisons would flush subnormals.
__device__ __forceinline__ int order_key(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// Per segment of rows and column: the extremes, Σ (x − anchor) and Σ (x − anchor)².
// The anchor is the first row that is kept. Grid: (column groups, segments of a tile, tiles).
KERNEL ranges(
    const Stored* __restrict__ x, long long ld, long long n, long long d, long long tile_rows,
    long long segment_rows, const bool* __restrict__ mask, const long long* __restrict__ listed,  // or null
    double* __restrict__ anchor, int* __restrict__ lows,
    int* __restrict__ highs, double* __restrict__ sums, double* __restrict__ squares) {
    __shared__ int shared_low[8][COLUMNS], shared_high[8][COLUMNS];
    __shared__ double shared_sum[8][COLUMNS], shared_square[8][COLUMNS];
    const long long column = (long long)blockIdx.x * COLUMNS + 4 * threadIdx.x;
    const long long first = blockIdx.z * tile_rows + blockIdx.y * segment_rows;
    const long long end = at_most(first + segment_rows, at_most((blockIdx.z + 1) * tile_rows, n));
    const Stored* anchor_row = x + (listed ? listed[0] : 0) * ld;
    const Quad<Value> first_row = load_quad(anchor_row, column, d);
    int low[4], high[4];
    double pivot[4], sum[4], square[4];
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        low[v] = 0x7fffffff;
        high[v] = -0x7fffffff - 1;
        pivot[v] = widen(first_row.v[v]);
        sum[v] = square[v] = 0;
    }
#pragma unroll 4
    for (long long row = first + threadIdx.y; row < end; row += 8) {
        const Quad<Value> values = load_quad(x + row * ld, column, d);
        const bool kept = !mask || mask[row];
#pragma unroll
        for (int v = 0; v < 4; ++v) {
            const int key = order_key(__float_as_int(values.v[v]));
            low[v] = kept ? min(low[v], key) : low[v];
            high[v] = kept ? max(high[v], key) : high[v];
            // As with any weight of 0, a NaN that is masked is still noticed.
            const double shifted = (widen(values.v[v]) - pivot[v]) * kept;
            sum[v] += shifted;
            square[v] += shifted * shifted;
        }
    }
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        shared_low[threadIdx.y][4 * threadIdx.x + v] = low[v];
        shared_high[threadIdx.y][4 * threadIdx.x + v] = high[v];
        shared_sum[threadIdx.y][4 * threadIdx.x + v] = sum[v];
        shared_square[threadIdx.y][4 * threadIdx.x + v] = square[v];
    }
    __syncthreads();

    const int local = threadIdx.y * 32 + threadIdx.x;
    const long long own = (long long)blockIdx.x * COLUMNS + local;
    if (local >= COLUMNS || own >= d) return;
    int lowest = shared_low[0][local], highest = shared_high[0][local];
    double total = 0, total_square = 0;
#pragma unroll
    for (int y = 0; y < 8; ++y) {
        lowest = min(lowest, shared_low[y][local]);
        highest = max(highest, shared_high[y][local]);
        total += shared_sum[y][local];
        total_square += shared_square[y][local];
    }
    const long long at = ((long long)blockIdx.z * gridDim.y + blockIdx.y) * d + own;
    lows[at] = lowest;
    highs[at] = highest;
    sums[at] = total;
    squares[at] = total_square;
    if (blockIdx.y == 0 && blockIdx.z == 0) anchor[own] = widen(decode(anchor_row[own]));
}

// Per tile and column: the map (x − middle)·scale of its range onto ±256·LIMIT, the size of one
// integer step, and the two sums. It also clears q_sums. Grid: (groups of THREADS columns, tiles).
KERNEL scales(
    const int* __restrict__ lows, const int* __restrict__ highs, const double* __restrict__ sums,
    const double* __restrict__ squares, long long segments, long long d, double* __restrict__ middles,
    double* __restrict__ factors, double* __restrict__ steps, double* __restrict__ tile_sums,
    double* __restrict__ tile_squares, int* __restrict__ q_sums) {
    const long long column = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (column >= d) return;
    int lowest = 0x7fffffff, highest = -0x7fffffff - 1;
    double total = 0, total_square = 0;
    for (long long segment = 0; segment < segments; ++segment) {
        const long long at = (blockIdx.y * segments + segment) * d + column;
        lowest = min(lowest, lows[at]);
        highest = max(highest, highs[at]);
        total += sums[at];
        total_square += squares[at];
    }
    const double low = widen(__int_as_float(order_key(lowest)));
    const double high = widen(__int_as_float(order_key(highest)));
    double middle = (low + high) / 2;
    double scale = high > low ? 256.0 * LIMIT / (high - middle) : 0;
    if (scale > 0 && scale <= LARGEST_FLOAT_SCALE) {  // keep to numbers that a float holds
        middle = widen((float)middle);
        const double reach = high - middle > middle - low ? high - middle : middle - low;
        scale = widen((float)(256.0 * LIMIT / reach));
    }
    const long long at = blockIdx.y * d + column;
    middles[at] = middle;
    factors[at] = scale;
    steps[at] = scale > 0 ? 256 / scale : 0;
    tile_sums[at] = total;
    tile_squares[at] = total_square;
    q_sums[at] = 0;
}

// A byte of dither for each of four adjacent columns.
__device__ __forceinline__ unsigned dither_bytes(unsigned row, unsigned quad) {
    unsigned h = row * 0x9E3779B1u + quad * 0x85EBCA77u;
    h = (h ^ (h >> 16)) * 0x7FEB352Du;
    h = (h ^ (h >> 15)) * 0x846CA68Bu;
    return h ^ (h >> 16);
}

#endif  // EXACT

// planes[tile][plane · padded_d + column][row], the high plane first, with zeros as padding;
// and each column's integer sum, added into q_sums[tile][column].
// Grid: (column groups, groups of SLICE_ROWS rows of a tile, tiles).
KERNEL slice(
    const Stored* __restrict__ x, long long ld, long long n, long long d, long long tile_rows,
    long long padded_d, long long first_row, const bool* __restrict__ mask,  // or null
    const double* __restrict__ middles,
    const double* __restrict__ factors, signed char* __restrict__ planes, int* __restrict__ q_sums) {
    // A thread packs 16 rows of a column into one slot. Slots are permuted by column, to spread
    // the writes and the reads over the banks.
    __shared__ Quad<unsigned> turned[PLANES][COLUMNS][8];
    __shared__ int shared_sum[8][COLUMNS];
    const long long column = (long long)blockIdx.x * COLUMNS + 4 * threadIdx.x;
    const long long row_in_tile = (long long)blockIdx.y * SLICE_ROWS;
    const long long first = blockIdx.z * tile_rows + row_in_tile + 16 * threadIdx.y;

#ifndef EXACT
    float middle[4], scale[4];
    bool narrow[4];
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        const long long at = blockIdx.z * d + at_most(column + v, d - 1);
        middle[v] = (float)middles[at];
        scale[v] = (float)factors[at];
        narrow[v] = factors[at] > LARGEST_FLOAT_SCALE;
    }
#endif
    const int slot = threadIdx.y ^ (threadIdx.x & 7);
    int sums[4] = {0, 0, 0, 0};
    unsigned wanted = 0;  // a bit for each of the 16 rows
#pragma unroll 1
    for (int r = 0; r < 16 && first + r < n; ++r) wanted |= (unsigned)(!mask || mask[first + r]) << r;
#pragma unroll 1
    for (int group = 0; group < 16 / BATCH; ++group) {
        const long long row = first + BATCH * group;
        Quad<Value> values[BATCH];
#pragma unroll
        for (int r = 0; r < BATCH; ++r) values[r] = load_quad(x + at_most(row + r, n - 1) * ld, column, d);
#pragma unroll
        for (int v = 0; v < 4; ++v) {
            int q[BATCH];
#ifdef EXACT
#pragma unroll
            for (int r = 0; r < BATCH; ++r) q[r] = values[r].v[v] - ((Stored)-1 > 0 ? 128 : 0);
#else
            if (narrow[v]) {
                const long long at = blockIdx.z * d + at_most(column + v, d - 1);
#pragma unroll
                for (int r = 0; r < BATCH; ++r)
                    q[r] = __double2int_rn((widen(values[r].v[v]) - middles[at]) * factors[at]);
            } else {
#pragma unroll
                for (int r = 0; r < BATCH; ++r) q[r] = __float2int_rn((values[r].v[v] - middle[v]) * scale[v]);
            }
#pragma unroll
            for (int r = 0; r < BATCH; ++r) {
                const unsigned dither = dither_bytes((unsigned)(first_row + row + r), (unsigned)(column / 4));
                q[r] = (max(-256 * LIMIT, min(256 * LIMIT, q[r])) + (int)((dither >> (8 * v)) & 255)) >> 8;
            }
#endif
            unsigned high[BATCH / 4] = {}, low[BATCH / 4] = {};
#pragma unroll
            for (int r = 0; r < BATCH; ++r) {
                const int kept = (wanted >> (BATCH * group + r) & 1) && column + v < d ? q[r] : 0;
                sums[v] += kept;
                high[r / 4] |= (unsigned)(((kept + 128) >> 8) & 255) << (8 * (r % 4));
                low[r / 4] |= (unsigned)(kept & 255) << (8 * (r % 4));
            }
#pragma unroll
            for (int word = 0; word < BATCH / 4; ++word) {
                const int at = group * (BATCH / 4) + word;
                if (PLANES == 2) turned[0][4 * threadIdx.x + v][slot].v[at] = high[word];
                turned[PLANES - 1][4 * threadIdx.x + v][slot].v[at] = low[word];
            }
        }
    }
#pragma unroll
    for (int v = 0; v < 4; ++v) shared_sum[threadIdx.y][4 * threadIdx.x + v] = sums[v];
    __syncthreads();

    const int thread = threadIdx.y * 32 + threadIdx.x;
    const int part = thread % 8;
#pragma unroll
    for (int pass = 0; pass < COLUMNS / 32; ++pass) {
        const int local = 32 * pass + thread / 8;
        const long long own = (long long)blockIdx.x * COLUMNS + local;
        if (own >= padded_d) continue;
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) {
            signed char* line = planes + (((long long)blockIdx.z * PLANES + plane) * padded_d + own) * tile_rows;
            reinterpret_cast<Quad<unsigned>*>(line + row_in_tile)[part] =
                turned[plane][local][part ^ ((local / 4) & 7)];
        }
    }
    const long long own = (long long)blockIdx.x * COLUMNS + thread;
    if (thread < COLUMNS && own < d) {
        int sum = 0;
#pragma unroll
        for (int y = 0; y < 8; ++y) sum += shared_sum[y][thread];
        atomicAdd(q_sums + blockIdx.z * d + own, sum);
    }
}

// The mean of all the rows, and `gaps`: √rows · (tile mean − mean). For one plane, also the diagonal
// of the scatter, from the range pass. A tile's column is `coarse` if its squared range is over
// 1 / `shares` of the column's scatter so far. Grid: (groups of THREADS columns).
KERNEL means(
    const double* __restrict__ steps, const double* __restrict__ tile_sums,
    const double* __restrict__ tile_squares,  // these three are null if EXACT
    const int* __restrict__ q_sums,
    const long long* __restrict__ counts,  // or null
    const double* __restrict__ earlier_calls, const double* __restrict__ earlier_chunks,  // scatters, or null
    long long shares, long long n, long long d, long long tile_rows, double* __restrict__ weight,
    double* __restrict__ anchor, double* __restrict__ offset, double* __restrict__ gaps,
    double* __restrict__ diagonal, bool* __restrict__ coarse) {
    const long long column = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (column >= d) return;
    const long long tiles = (n + tile_rows - 1) / tile_rows, rows = counts ? counts[tiles] : n;
    double total = 0;
    for (long long at = column; at < tiles * d; at += d) total += tile_sums ? tile_sums[at] : q_sums[at];
    const double mean = total / (double)(rows + !rows);
    for (long long tile = 0, at = column; tile < tiles; ++tile, at += d) {
        const double own = (double)rows_of_tile(counts, tile, tile_rows, n);
        gaps[at] = ((tile_sums ? tile_sums[at] : q_sums[at]) / (own + !own) - mean) * sqrt(own);
    }
#ifdef EXACT
    anchor[column] = (Stored)-1 > 0 ? 128 : 0;
#else
    double scatter = 0;
    for (long long at = column; at < tiles * d; at += d) scatter += tile_squares[at];
    scatter -= (double)rows * mean * mean;
    if (PLANES == 1) diagonal[column] = scatter;
    if (earlier_calls) scatter += earlier_calls[column * d + column];
    if (earlier_chunks) scatter += earlier_chunks[column * d + column];
    for (long long at = column; at < tiles * d; at += d) {
        const double range = 2 * LIMIT * steps[at];
        coarse[at] = (double)shares * range * range > scatter;
    }
#endif
    offset[column] = mean;
    if (column == 0) *weight = (double)rows;
}

// The scatter about the mean of all the rows, from the lower triangle of each tile's product of its
// stacked planes; or from the rows themselves, in float64, for a coarse column or if a mask keeps few.
// Only the card knows which those are, so cuBLAS could not be asked without a wait. Block: (32, 8).
KERNEL combine(
    const Stored* __restrict__ x, long long ld, long long n, long long d, long long tile_rows,
    long long padded_d, const int* __restrict__ products, const int* __restrict__ q_sums,
    const double* __restrict__ steps, const bool* __restrict__ coarse,  // null if EXACT
    const double* __restrict__ gaps, const double* __restrict__ diagonal,  // or null
    const bool* __restrict__ mask, const long long* __restrict__ counts, const long long* __restrict__ listed,  // or null
    const double* __restrict__ anchor, const double* __restrict__ offset, double* __restrict__ scatter) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    const long long j = (long long)blockIdx.y * blockDim.y + threadIdx.y;
    if (j >= d || i > j) return;
    const long long width = PLANES * padded_d, tiles = (n + tile_rows - 1) / tile_rows;
    const bool few = counts && counts[tiles] < FEW_ROWS;
    const double mean_i = anchor[i] + offset[i], mean_j = anchor[j] + offset[j];
    const auto term = [=](long long row) {
        return (widen(decode(x[row * ld + i])) - mean_i) * (widen(decode(x[row * ld + j])) - mean_j);
    };
    double total = 0;
    for (long long rank = 0; few && rank < counts[tiles]; ++rank) total += term(listed[rank]);
    for (long long tile = 0; !few && tile < tiles; ++tile) {
        if (coarse && (coarse[tile * d + i] || coarse[tile * d + j])) {
            const long long end = at_most((tile + 1) * tile_rows, n);
#pragma unroll 8
            for (long long row = tile * tile_rows; row < end; ++row) total += term(row) * (!mask || mask[row]);
            continue;
        }
        const int* product = products + tile * width * width;
        long long qq = product[j * width + i];
        if (PLANES == 2) {
            const int* by_low = product + padded_d * width;
            qq = 65536 * qq + 256 * ((long long)by_low[j * width + i] + by_low[i * width + j]) +
                 by_low[j * width + padded_d + i];
        }
        // Exact: with at most 65,536 rows, each term is below 2⁶².
        const long long rows = rows_of_tile(counts, tile, tile_rows, n);
        const long long centred = rows * qq - (long long)q_sums[tile * d + i] * q_sums[tile * d + j];
        const double unscaled = (double)centred / (double)(rows + !rows);
        total += (steps ? unscaled * steps[tile * d + i] * steps[tile * d + j] : unscaled) +
                 gaps[tile * d + i] * gaps[tile * d + j];
    }
    if (diagonal && i == j) total = diagonal[i];
    scatter[j * d + i] = total;
    scatter[i * d + j] = total;
}
