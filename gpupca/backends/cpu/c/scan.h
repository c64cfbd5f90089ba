// The nearest codes to some queries, straight from the packed bytes. A lane is a row: a block of
// rows is decoded once, and then meets every query.

enum { BLOCK_ROWS = 2 * LANES };

INLINE Floats gather(const float* table, Words places) {
#if LANES == 16
    return _mm512_i32gather_ps((Integers)places, table, 4);
#else
    return _mm256_i32gather_ps(table, (Integers)places, 4);
#endif
}

INLINE Words gather_words(const char* bytes, Words offsets) {
#if LANES == 16
    return (Words)_mm512_i32gather_epi32((Integers)offsets, bytes, 1);
#else
    return (Words)_mm256_i32gather_epi32((const int*)bytes, (Integers)offsets, 1);
#endif
}

// From registers where the table fits in two.
INLINE Floats look_up(const float* table, int bits, Words places) {
    if (1 << bits > 2 * LANES) return gather(table, places);
    const Floats low = INTRINSIC(loadu_ps)(table);
#if LANES == 16
    return _mm512_permutex2var_ps(low, (Integers)places, _mm512_loadu_ps(table + LANES));
#else
    const Floats first = _mm256_permutevar8x32_ps(low, (Integers)places);
    if (1 << bits <= LANES) return first;
    const Floats second = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + LANES), (Integers)places);
    return _mm256_blendv_ps(first, second, (Floats)(places << 28));
#endif
}

INLINE unsigned lanes_below(Floats values, float limit) {
#if LANES == 16
    return _mm512_cmp_ps_mask(values, _mm512_set1_ps(limit), _CMP_LT_OQ);
#else
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_set1_ps(limit), _CMP_LT_OQ));
#endif
}

// Fills `block` with coordinates. Those after the head have still to be multiplied by `factors`.
APART void decode_block(const Layout* layout, Rows codes, Floats (*restrict block)[2], Floats* factors) {
    Words offsets[2], words[2] = {{0}}, last_head[2] = {{0}};
    Floats squares[2] = {{0}};
    for (int v = 0; v < 2; ++v)
        for (int lane = 0; lane < LANES; ++lane)
            offsets[v][lane] = (uint32_t)(at_most(v * LANES + lane, codes.n - 1) * codes.stride);
    int32_t loaded = -1;
    for (ptrdiff_t f = 0; f < layout->m; ++f) {
        const Field field = layout->fields[f];
        if (field.byte != loaded) {
            loaded = field.byte;
            for (int v = 0; v < 2; ++v) words[v] = gather_words(codes.data + loaded, offsets[v]);
        }
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
            const Words places = words[v] >> field.shift & ((1u << field.bits) - 1);
            if (__builtin_expect(f < layout->head, 0)) {
                block[f][v] = f ? (Floats){0} : gather(layout->along, places);
                last_head[v] = places;
                continue;
            }
            const Floats level = look_up(layout->levels + (1 << field.bits), field.bits, places);
            const Floats value = block[f][v] = level * layout->spreads[f];
            squares[v] = FMA_FLOATS(value, value, squares[v]);
        }
    }
    for (int v = 0; v < 2; ++v) {
        const Floats length = INTRINSIC(sqrt_ps)(INTRINSIC(max_ps)(squares[v], INTRINSIC(set1_ps)(1e-30f)));
        factors[v] = layout->across ? gather(layout->across, last_head[v]) / length : (Floats){0} + 1;
    }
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

// `count` queries from `first`, against a block whose first row is `row`.
INLINE void meet(const Search* search, ptrdiff_t first, int count, int is_l2, const Floats (*block)[2],
                 const Floats* factors, uint32_t wanted, ptrdiff_t row) {
    const ptrdiff_t m = search->layout.m, head = is_l2 ? 0 : search->layout.head, k = search->k;
    const float* queries = search->queries + first * m;
    Floats sums[HALF][2] = {{{0}}};
    for (ptrdiff_t f = head; f < m; ++f)
#pragma GCC unroll 8
        for (int q = 0; q < count; ++q)
#pragma GCC unroll 2
            for (int v = 0; v < 2; ++v) {
                const Floats query = INTRINSIC(set1_ps)(queries[q * m + f]), gap = query - block[f][v];
                // Differences first, since ‖c‖² − 2q·c cancels where both are far from the origin.
                sums[q][v] = is_l2 ? FMA_FLOATS(gap, gap, sums[q][v]) : FMA_FLOATS(query, block[f][v], sums[q][v]);
            }
#pragma GCC unroll 8
    for (int q = 0; q < count; ++q)
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
            Floats costs = sums[q][v];
            if (!is_l2) costs = -costs * factors[v];
            if (head) costs -= block[0][v] * queries[q * m];
            float* best = search->costs + (first + q) * k;
            for (unsigned lanes = lanes_below(costs, best[0]) & wanted >> v * LANES; lanes; lanes &= lanes - 1) {
                const int lane = __builtin_ctz(lanes);
                if (costs[lane] < best[0])
                    replace_worst(best, search->rows + (first + q) * k, k, costs[lane], row + v * LANES + lane);
            }
        }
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
        Floats factors[2];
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
