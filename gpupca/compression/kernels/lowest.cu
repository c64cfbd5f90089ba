// The k lowest costs of each segment of each row, in order, with their places. Ties go to the
// earlier place. Where a segment has fewer than k below infinity, the rest are infinite, at place 0.
// Grid: (segments, rows).

#define NOWHERE 0x7fffffff

struct Entry {
    Real cost;
    int at;
};

__device__ __forceinline__ bool is_before(Entry a, Entry b) {
    return a.cost < b.cost || (a.cost == b.cost && a.at < b.at);
}

// The first entry of this thread's that comes after `last`.
__device__ __forceinline__ Entry next_after(Entry last, const Real* costs, int count) {
    Entry next = {infinity(), NOWHERE};
    for (int at = threadIdx.x; at < count; at += THREADS) {
        const Entry entry = {costs[at], at};
        if (entry.cost < next.cost && is_before(last, entry)) next = entry;
    }
    return next;
}

KERNEL lowest(
    const Real* __restrict__ costs,
    const long long* __restrict__ places,  // of `costs`, or null for 0, 1, 2, ...
    long long width, long long segment, long long k, Real* __restrict__ kept_costs,
    long long* __restrict__ kept_places) {
    __shared__ Entry heads[THREADS], leaders[16];
    const long long start = blockIdx.x * segment, first = blockIdx.y * width + start;
    const long long out = ((long long)blockIdx.y * gridDim.x + blockIdx.x) * k;
    const int count = (int)at_most(segment, width - start), thread = threadIdx.x;
    heads[thread] = next_after({-infinity(), -1}, costs + first, count);
    for (long long rank = 0; rank < k; ++rank) {
        __syncthreads();
        if (thread < 16) {
            Entry best = heads[thread];
            for (int other = thread + 16; other < THREADS; other += 16)
                if (is_before(heads[other], best)) best = heads[other];
            leaders[thread] = best;
        }
        __syncthreads();
        Entry best = leaders[0];
        for (int other = 1; other < 16; ++other)
            if (is_before(leaders[other], best)) best = leaders[other];
        if (thread != best.at % THREADS) continue;  // only its owner looks for another
        kept_costs[out + rank] = best.cost;
        kept_places[out + rank] = best.at == NOWHERE ? 0 : places ? places[first + best.at] : start + best.at;
        heads[thread] = next_after(best, costs + first, count);
    }
}
