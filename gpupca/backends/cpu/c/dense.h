// Dense rows times eight vectors, and back, in float64. BLAS would spend its time copying the rows.

// A patch of the rows is widened and shifted where it stays in the first-level cache. A band of
// them is read twice, the second time from the second-level cache.
enum { BAND_ROWS = 32, PATCH_COLUMNS = 64, AT_ONCE = HALF == 2 ? 2 : HALF };

typedef double Patch[BAND_ROWS][PATCH_COLUMNS];

INLINE void widen_patch(Rows band, ptrdiff_t left, ptrdiff_t width, const double* restrict shift, Patch patch) {
    for (ptrdiff_t row = 0; row < band.n; ++row) {
        const char* at = band.data + row * band.stride + left * value_size(band.format);
        double* restrict into = patch[row];
        if (band.format == FLOAT32)
            for (ptrdiff_t j = 0; j < width; ++j) into[j] = ((const float*)at)[j] - shift[left + j];
        else
            for (ptrdiff_t j = 0; j < width; ++j) into[j] = ((const double*)at)[j] - shift[left + j];
        for (int line = 0; line < PATCH_COLUMNS * 4 / LINE; ++line)
            __builtin_prefetch(at + width * value_size(band.format) + line * LINE);
    }
}

// sums[i] += Σ values[i·across + k·along] · lines[k], for `count` values of i and `terms` of k.
INLINE void add_lines(const double* values, ptrdiff_t across, ptrdiff_t along, const Line* lines, ptrdiff_t terms,
                      Line* sums, int count) {
    Doubles own[AT_ONCE][WIDTH / HALF] = {{{0}}};
#pragma GCC unroll 2
    for (ptrdiff_t k = 0; k < terms; ++k)
#pragma GCC unroll 8
        for (int i = 0; i < count; ++i)
#pragma GCC unroll 4
            for (int v = 0; v < WIDTH / HALF; ++v)
                own[i][v] = fma_doubles(all_doubles(values[i * across + k * along]), lines[k].parts[v], own[i][v]);
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i)
#pragma GCC unroll 4
        for (int v = 0; v < WIDTH / HALF; ++v) sums[i].parts[v] += own[i][v];
}

INLINE void add_all_lines(const double* values, ptrdiff_t across, ptrdiff_t along, const Line* lines, ptrdiff_t terms,
                          Line* sums, ptrdiff_t count) {
    ptrdiff_t i = 0;
    for (; i + AT_ONCE <= count; i += AT_ONCE) add_lines(values + i * across, across, along, lines, terms, sums + i, AT_ONCE);
    for (; i < count; ++i) add_lines(values + i * across, across, along, lines, terms, sums + i, 1);
}

FUNCTION void add_dense_product(Rows rows, const double* shift, const Product* product) {
    _Alignas(LINE) Patch patch;
    for (ptrdiff_t first = 0; first < rows.n; first += BAND_ROWS) {
        const Rows band = rows_from(rows, first, BAND_ROWS);
        _Alignas(LINE) double scores[BAND_ROWS][WIDTH] = {{0}};
        for (ptrdiff_t left = 0; left < rows.d; left += PATCH_COLUMNS) {
            const ptrdiff_t width = at_most(PATCH_COLUMNS, rows.d - left);
            widen_patch(band, left, width, shift, patch);
            add_all_lines(*patch, PATCH_COLUMNS, 1, (Line*)product->vectors + left, width, (Line*)scores, band.n);
        }
        finish_scores(scores, first, band.n, product);
        for (ptrdiff_t left = 0; left < rows.d; left += PATCH_COLUMNS) {
            const ptrdiff_t width = at_most(PATCH_COLUMNS, rows.d - left);
            widen_patch(band, left, width, shift, patch);
            add_all_lines(*patch, 1, PATCH_COLUMNS, (Line*)scores, band.n, (Line*)product->out + left, width);
        }
    }
}
