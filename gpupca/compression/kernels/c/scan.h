// The nearest codes to some queries, straight from the packed bytes. A lane is a row: a block of
// rows is decoded once, and then meets every query.

enum { BLOCK_ROWS = 2 * LANES };

// Fills `block` with coordinates. Those after the head have still to be multiplied by `factors`.
// Given one `query`, it keeps only the head, and gives the products of the others in `dots`.
INLINE void decode(Layout layout, Rows codes, const float* query, Floats (*restrict block)[2],
                   Floats* factors, Floats* dots) {
    Words offsets[2], loaded[2] = {{0}}, last_head[2] = {{0}};
    Floats squares[2] = {{0}}, sums[2] = {{0}};
    for (int v = 0; v < 2; ++v) {
        const Words rows = count_from((uint32_t)(v * LANES));  // those beyond the last read the first
        offsets[v] = (rows & (Words)(rows < (uint32_t)codes.n)) * (uint32_t)codes.stride;
    }
    int32_t byte = -1;
    for (ptrdiff_t f = 0; f < layout.m;) {
        const Field field = layout.fields[f];
        if (field.byte != byte) {
            byte = field.byte;
            for (int v = 0; v < 2; ++v) loaded[v] = gather_words(codes.data + byte, offsets[v]);
        }
        const Words bits = (Words){0} + (uint32_t)field.bits, mask = (((Words){0} + 1) << bits) - 1;
        Words words[2] = {loaded[0] >> field.shift, loaded[1] >> field.shift};
        if (f < layout.head) {
            for (int v = 0; v < 2; ++v) {
                last_head[v] = words[v] & mask;
                block[f][v] = f ? (Floats){0} : gather_floats(layout.leads, last_head[v]);
            }
            ++f;
            continue;
        }
        // A small table is repeated along a register, so that its places need no mask.
        const float* levels = layout.levels + (1 << field.bits);
        const Floats table = permute_floats(load_floats(levels), count_from(0) & mask);
        const int is_small = 1 << field.bits <= LANES;
        for (const ptrdiff_t stop = f + field.run; f < stop; ++f)
#pragma GCC unroll 2
            for (int v = 0; v < 2; ++v) {
                const Floats level = is_small ? permute_floats(table, words[v]) : gather_floats(levels, words[v] & mask);
                const Floats value = level * layout.spreads[f];
                words[v] = shift_right(words[v], bits);
                squares[v] = fma_floats(value, value, squares[v]);
                if (query) sums[v] = fma_floats(all_floats(query[f]), value, sums[v]);
                else block[f][v] = value;
            }
    }
    for (int v = 0; v < 2; ++v) {
        const Floats length = sqrt_floats(max_floats(squares[v], all_floats(1e-30f)));
        factors[v] = (Floats){0} + 1;
        if (layout.lengths) factors[v] = gather_floats(layout.lengths, last_head[v]) / length;
        if (query) dots[v] = sums[v];
    }
}

APART void decode_block(const Layout* layout, Rows codes, Floats (*block)[2], Floats* factors) {
    decode(*layout, codes, NULL, block, factors, NULL);
}

APART __attribute__((nonnull)) void decode_for_one(const Layout* layout, Rows codes, const float* query,
                                                   Floats (*block)[2], Floats* factors, Floats* dots) {
    decode(*layout, codes, query, block, factors, dots);
}

// Each query's k best are a heap with the worst on top. Among equal costs, the later row is worse.
APART void replace_worst(float* costs, int64_t* rows, ptrdiff_t k, float cost, int64_t row) {
    ptrdiff_t at = 0;
    for (ptrdiff_t child; (child = 2 * at + 1) < k; at = child) {
        if (child + 1 < k && (costs[child + 1] > costs[child] ||
                              (costs[child + 1] == costs[child] && rows[child + 1] > rows[child])))
            ++child;
        if (costs[child] <= cost) break;
        costs[at] = costs[child], rows[at] = rows[child];
    }
    costs[at] = cost, rows[at] = row;
}

// Turns one vector of a query's sums into costs, and keeps those that beat its kth best.
INLINE void offer(const Search* search, ptrdiff_t query, int is_l2, Floats costs, const Floats (*block)[2],
                  const Floats* factors, int v, uint32_t wanted, ptrdiff_t row) {
    if (!is_l2) costs = -costs * factors[v];
    if (!is_l2 && search->layout.head) costs -= block[0][v] * search->queries[query * search->layout.m];
    const ptrdiff_t k = search->k;
    float* best = search->costs + query * k;
    for (unsigned lanes = lanes_below(costs, best[0]) & wanted >> v * LANES; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        if (costs[lane] < best[0]) replace_worst(best, search->rows + query * k, k, costs[lane], row + v * LANES + lane);
    }
}

// `count` queries from `first`, against a block whose first row is `row`.
INLINE void meet(const Search* search, ptrdiff_t first, int count, int is_l2, const Floats (*block)[2],
                 const Floats* factors, uint32_t wanted, ptrdiff_t row) {
    const ptrdiff_t m = search->layout.m, head = is_l2 ? 0 : search->layout.head;
    const float* queries = search->queries + first * m;
    Floats sums[HALF][2] = {{{0}}};
    for (ptrdiff_t f = head; f < m; ++f)
#pragma GCC unroll 8
        for (int q = 0; q < count; ++q)
#pragma GCC unroll 2
            for (int v = 0; v < 2; ++v) {
                const Floats query = all_floats(queries[q * m + f]), gap = query - block[f][v];
                // Differences first, since ‖c‖² − 2q·c cancels where both are far from the origin.
                sums[q][v] = is_l2 ? fma_floats(gap, gap, sums[q][v]) : fma_floats(query, block[f][v], sums[q][v]);
            }
#pragma GCC unroll 8
    for (int q = 0; q < count; ++q)
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) offer(search, first + q, is_l2, sums[q][v], block, factors, v, wanted, row);
}

INLINE void meet_all(const Search* search, int is_l2, const Floats (*block)[2], const Floats* factors,
                     uint32_t wanted, ptrdiff_t row) {
    ptrdiff_t first = 0;
    for (; first + HALF <= search->count; first += HALF) meet(search, first, HALF, is_l2, block, factors, wanted, row);
    for (; first < search->count; ++first) meet(search, first, 1, is_l2, block, factors, wanted, row);
}

FUNCTION void scan(const Search* search, Rows codes, char* scratch) {
    Floats(*block)[2] = (Floats(*)[2])(scratch + -(uintptr_t)scratch % LINE);
    for (ptrdiff_t row = 0; row < codes.n; row += BLOCK_ROWS) {
        const Rows own = rows_from(codes, row, BLOCK_ROWS), next = rows_from(codes, row + own.n, BLOCK_ROWS);
        uint32_t wanted = (uint32_t)((UINT64_C(1) << own.n) - 1);
        for (ptrdiff_t r = 0; search->allowed && r < own.n; ++r) wanted ^= (uint32_t)!search->allowed[row + r] << r;
        if (!wanted) continue;
        for (ptrdiff_t at = 0; at < next.n * at_most(next.stride, 4 * LINE); at += LINE) __builtin_prefetch(next.data + at);
        Floats factors[2], dots[2];
        if (search->count == 1 && !search->is_l2) {
            decode_for_one(&search->layout, own, search->queries, block, factors, dots);
            for (int v = 0; v < 2; ++v) offer(search, 0, 0, dots[v], block, factors, v, wanted, search->first_row + row);
            continue;
        }
        decode_block(&search->layout, own, block, factors);
        if (search->is_l2) {
            for (ptrdiff_t f = search->layout.head; f < search->layout.m; ++f)
                for (int v = 0; v < 2; ++v) block[f][v] *= factors[v];
            meet_all(search, 1, block, factors, wanted, search->first_row + row);
        } else {
            meet_all(search, 0, block, factors, wanted, search->first_row + row);
        }
    }
}
