// Sparse rows times eight vectors, and back, in float64. Products and sums are rounded apart, so
// that every processor gives the same bits.

// Columns are taken in strips whose lines stay in the second-level cache, and rows in groups that
// each use a strip many times.
enum { STRIP_COLUMNS = 6144, LEAST_VISIT = 4, AHEAD = 4 };

typedef struct {
    Doubles parts[WIDTH / HALF];
} __attribute__((may_alias)) Line;

// From xV to t, for `n` rows from `first`.
INLINE void finish_scores(double (*scores)[WIDTH], ptrdiff_t first, ptrdiff_t n, const Product* product) {
    for (ptrdiff_t row = 0; row < n; ++row)
        for (int v = 0; v < WIDTH; ++v)
            product->total[v] += scores[row][v] = (scores[row][v] - product->centre[v]) * product->weights[first + row];
}

// scores += x · lines for each of `n` rows; or if `spreads`, lines += xᵀ · scores.
INLINE int sweep(const Sparse* rows, ptrdiff_t first, ptrdiff_t n, ptrdiff_t d, ptrdiff_t strip,
                 Line* restrict lines, SparseScratch* restrict group, int spreads) {
    const int32_t* starts = rows->starts + first;
    const uint32_t* column_of = (const uint32_t*)rows->indices;
    const double* values = rows->values;
    memcpy(group->next, starts, (size_t)n * sizeof *starts);
    for (ptrdiff_t left = 0; left < d; left += strip) {
        const ptrdiff_t right = at_most(left + strip, d);
        for (ptrdiff_t row = 0; row < n; ++row) {
            const ptrdiff_t later = group->next[row + AHEAD < n ? row + AHEAD : row];
            __builtin_prefetch(column_of + later);
            __builtin_prefetch(values + later);
            Line score = *(Line*)group->scores[row];
            ptrdiff_t e = group->next[row];
            for (const ptrdiff_t stop = starts[row + 1]; e < stop && column_of[e] < right; ++e) {
                Doubles* line = lines[column_of[e]].parts;
                const Doubles value = all_doubles(values[e]);
                for (int v = 0; v < WIDTH / HALF; ++v)
                    if (spreads) line[v] += value * score.parts[v];
                    else score.parts[v] += value * line[v];
            }
            group->next[row] = (int32_t)e;
            if (!spreads) *(Line*)group->scores[row] = score;
        }
    }
    return !memcmp(group->next, starts + 1, (size_t)n * sizeof *starts);  // or an index was beyond d
}

FUNCTION int add_sparse_product(const Sparse* rows, const Product* product, SparseScratch* group) {
    const ptrdiff_t n = rows->lines, d = product->d;
    const ptrdiff_t strip = d / (1 + at_most(d / STRIP_COLUMNS, rows->entries / (LEAST_VISIT * n + 1))) + 1;
    for (ptrdiff_t first = 0; first < n; first += SPARSE_GROUP_ROWS) {
        const ptrdiff_t count = at_most(n - first, SPARSE_GROUP_ROWS);
        memset(group->scores, 0, (size_t)count * sizeof(Line));
        if (!sweep(rows, first, count, d, strip, (Line*)product->vectors, group, 0)) return 0;
        finish_scores(group->scores, first, count, product);
        sweep(rows, first, count, d, strip, (Line*)product->out, group, 1);
    }
    return 1;
}
