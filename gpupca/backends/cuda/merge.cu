// Chan's formula, as in sums.py, with the check that its result is finite.

struct Side {
    double weight;
    const double *anchor, *offset, *scatter;  // null for the sum of nothing
};

__device__ __forceinline__ double entry(const double* array, long long at) { return array ? array[at] : 0; }

__device__ __forceinline__ double gap_at(const Side& a, const Side& b, long long j) {
    return (entry(b.anchor, j) - entry(a.anchor, j)) + (entry(b.offset, j) - entry(a.offset, j));
}

// With `good`, a result that would not be finite is replaced by `a`.
// Each block decides that for itself, from the diagonal. Grid: any number of blocks of THREADS.
KERNEL merge(
    long long d,
    const double* a_weight, const double* a_anchor, const double* a_offset, const double* a_scatter,  // or null
    const double* b_weight, const double* b_anchor, const double* b_offset, const double* b_scatter,
    double* weight, double* anchor, double* offset, double* scatter,
    bool* good) {  // or null
    __shared__ bool is_bad[THREADS];
    const Side a = {entry(a_weight, 0), a_anchor, a_offset, a_scatter};
    Side b = {*b_weight, b_anchor, b_offset, b_scatter};
    double total = a.weight + b.weight, divisor = total + (total == 0);
    double root = sqrt(a.weight / divisor * b.weight);

    bool bad = false;
    for (long long j = threadIdx.x; good && j < d; j += THREADS) {
        const double gap = gap_at(a, b, j), scaled = gap * root;
        bad |= !is_finite(scaled * scaled + entry(a.scatter, j * d + j) + b.scatter[j * d + j] + gap + total);
    }
    is_bad[threadIdx.x] = bad;
    __syncthreads();
    for (int thread = 0; good && thread < THREADS; ++thread) bad |= is_bad[thread];
    if (bad) {
        b = {0, nullptr, nullptr, nullptr};
        total = a.weight, divisor = total + (total == 0), root = 0;
    }

    for (long long i = blockIdx.x; i < d; i += gridDim.x) {
        const double scaled = gap_at(a, b, i) * root;
        for (long long j = threadIdx.x; j < d; j += THREADS)
            scatter[i * d + j] =
                scaled * (gap_at(a, b, j) * root) + entry(a.scatter, i * d + j) + entry(b.scatter, i * d + j);
    }
    if (blockIdx.x) return;
    // Step from the heavier mean: a side with no weight has no mean to speak of.
    const bool from_a = a.weight >= b.weight;
    for (long long j = threadIdx.x; j < d; j += THREADS) {
        const double gap = gap_at(a, b, j), start = entry(from_a ? a.anchor : b.anchor, j);
        const double step = from_a ? entry(a.offset, j) + gap * (b.weight / divisor)
                                   : entry(b.offset, j) - gap * (a.weight / divisor);
        const double moved = start + step;
        anchor[j] = moved;
        offset[j] = (start - moved) + step;
    }
    if (threadIdx.x) return;
    *weight = total;
    if (good) *good = !bad;
}
