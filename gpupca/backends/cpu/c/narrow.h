// Dense rows times eight vectors, and back, in float32. Both products run along the rows, so
// nothing is packed, and the second finds its band of rows in cache.

enum { NARROW_BAND = 12, DOWN = 3, ACROSS = 4 };  // DOWN × ACROSS sums stay in registers

INLINE void narrow_scores(const float* const* rows, ptrdiff_t d, const float* shift, const float* vectors,
                          float (*scores)[WIDTH], int first) {
    Floats sums[DOWN][ACROSS] = {{{0}}};
    ptrdiff_t j = 0;
    for (; j + LANES <= d; j += LANES) {
        Floats x[DOWN];
        for (int r = 0; r < DOWN; ++r) x[r] = load_floats(rows[r] + j) - load_floats(shift + j);
        for (int v = 0; v < ACROSS; ++v)
            for (int r = 0; r < DOWN; ++r)
                sums[r][v] = fma_floats(x[r], load_floats(vectors + (first + v) * d + j), sums[r][v]);
    }
#pragma GCC unroll 12
    for (int at = 0; at < DOWN * ACROSS; ++at) {
        const int r = at / ACROSS, v = first + at % ACROSS;
        const Floats lanes = sums[r][at % ACROSS];
        float sum = 0;
        for (int lane = 0; lane < LANES; ++lane) sum += lanes[lane];
        for (ptrdiff_t i = j; i < d; ++i) sum += (rows[r][i] - shift[i]) * vectors[v * d + i];
        scores[r][v] = sum;
    }
}

// Into DOWN vectors' worth of columns, from `left`.
INLINE void narrow_spread(const float* band, ptrdiff_t n, ptrdiff_t d, ptrdiff_t left, const float* shift,
                          float (*scores)[WIDTH], int first, float* out) {
    Floats sums[DOWN][ACROSS] = {{{0}}};
    for (ptrdiff_t row = 0; row < n; ++row) {
        const float* at = band + row * d + left;
        __builtin_prefetch((const char*)((uintptr_t)at + (uintptr_t)(4 * n * d + first / ACROSS * LINE)), 0, 2);
        Floats x[DOWN];
        for (int c = 0; c < DOWN; ++c) x[c] = load_floats(at + c * LANES) - load_floats(shift + left + c * LANES);
        for (int v = 0; v < ACROSS; ++v)
            for (int c = 0; c < DOWN; ++c) sums[c][v] = fma_floats(x[c], all_floats(scores[row][first + v]), sums[c][v]);
    }
#pragma GCC unroll 12
    for (int at = 0; at < DOWN * ACROSS; ++at) {
        float* to = out + (first + at % ACROSS) * d + left + at / ACROSS * LANES;
        const Floats sum = load_floats(to) + sums[at / ACROSS][at % ACROSS];
        memcpy(to, &sum, sizeof sum);
    }
}

// out += V Σ (x − shift)(x − shift)ᵀ, where `vectors` and `out` are (WIDTH, d).
FUNCTION void add_narrow_product(const float* rows, ptrdiff_t count, ptrdiff_t d, const float* shift,
                                 const float* vectors, float* out) {
    for (ptrdiff_t top = 0; top < count; top += NARROW_BAND) {
        const float* band = rows + top * d;
        const ptrdiff_t n = at_most(NARROW_BAND, count - top);
        float scores[NARROW_BAND][WIDTH];
        for (ptrdiff_t row = 0; row < n; row += DOWN) {
            const float* own[DOWN];
            for (int r = 0; r < DOWN; ++r) own[r] = band + at_most(row + r, n - 1) * d;
            for (int v = 0; v < WIDTH; v += ACROSS) narrow_scores(own, d, shift, vectors, scores + row, v);
        }
        ptrdiff_t j = 0;
        for (; j + DOWN * LANES <= d; j += DOWN * LANES)
            for (int v = 0; v < WIDTH; v += ACROSS) narrow_spread(band, n, d, j, shift, scores, v, out);
        for (; j < d; ++j)
            for (int v = 0; v < WIDTH; ++v) {
                float sum = 0;
                for (ptrdiff_t row = 0; row < n; ++row) sum += scores[row][v] * (band[row * d + j] - shift[j]);
                out[v * d + j] += sum;
            }
    }
}
