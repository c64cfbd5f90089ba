// The double path's kernels, beside centre.cu.

// partial[segment] = Σ w·(x − anchor) over a segment of rows. The anchor is a row of x.
// Grid: (segments, groups of 4·blockDim.x columns).
KERNEL shifted_sums(
    const Stored* __restrict__ x, long long ld, long long n, long long d, long long segment_rows,
    const double* __restrict__ weights,        // or null, for 1
    const long long* __restrict__ anchor_row,  // or null, for 0
    double* __restrict__ anchor, double* __restrict__ partial) {
    __shared__ double gathered[4][THREADS];
    const long long column = 4 * ((long long)blockIdx.y * blockDim.x + threadIdx.x);
    const long long first = blockIdx.x * segment_rows, end = at_most(first + segment_rows, n);
    const Quad<Value> pivot_row = load_quad(x + (anchor_row ? *anchor_row : 0) * ld, column, d);
    double pivot[4], sum[4];
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        pivot[v] = widen(pivot_row.v[v]);
        sum[v] = 0;
    }
#pragma unroll 4
    for (long long row = first + threadIdx.y; row < end; row += blockDim.y) {
        const Quad<Value> values = load_quad(x + row * ld, column, d);
        const double weight = weights ? weights[row] : 1.0;
#pragma unroll
        for (int v = 0; v < 4; ++v) sum[v] += weight * (widen(values.v[v]) - pivot[v]);
    }
#pragma unroll
    for (int v = 0; v < 4; ++v) gathered[v][threadIdx.y * blockDim.x + threadIdx.x] = sum[v];
    __syncthreads();
    if (threadIdx.y != 0) return;
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        if (column + v >= d) continue;
        double total = 0;
        for (unsigned y = 0; y < blockDim.y; ++y) total += gathered[v][y * blockDim.x + threadIdx.x];
        partial[blockIdx.x * d + column + v] = total;
        if (blockIdx.x == 0) anchor[column + v] = pivot[v];
    }
}

// offset = Σ partial / weight. Without weights, `weight` is set to n. Grid: (groups of THREADS columns).
KERNEL mean_offset(
    const double* __restrict__ partial, long long segments, long long n, long long d, long long has_weights,
    double* weight, double* __restrict__ offset) {
    const long long column = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (column >= d) return;
    const double total_weight = has_weights ? *weight : (double)n;
    double total = 0;
    for (long long segment = 0; segment < segments; ++segment) total += partial[segment * d + column];
    offset[column] = total / (total_weight + (total_weight == 0));
    if (column == 0 && !has_weights) *weight = total_weight;
}

// scatter = Σ products[tile], mirrored from the lower triangles. Block: (32, 8).
KERNEL add_tiles(
    const double* __restrict__ products, long long tiles, long long d, double* __restrict__ scatter) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    const long long j = (long long)blockIdx.y * blockDim.y + threadIdx.y;
    if (j >= d || i > j) return;
    double total = 0;
    for (long long tile = 0; tile < tiles; ++tile) total += products[(tile * d + j) * d + i];
    scatter[j * d + i] = total;
    scatter[i * d + j] = total;
}
