// The first pass over a tile: each column's mean, scatter and range.

// Rows are read in groups, left to right, so that memory sees a few long runs.
enum { GROUP_ROWS = 8 };

// One panel of a tile. The sums are float64, which no column's scale can overflow or underflow.
typedef struct {
    Floats low, high;
    double first[LANES];     // the tile's first row
    double mean[LANES];      // less `first`
    double squares[LANES];   // about the mean
    double gap[LANES];       // √(n₁n₂/n) (μ₂ − μ₁): Chan's term for joining the rows before
} Measures;

INLINE void measure_group(const char* at, ptrdiff_t stride, ptrdiff_t n, Format format,
                          Measures* panel) {
    Doubles *first = (Doubles*)panel->first, *sum = (Doubles*)panel->mean;
    Doubles* squares = (Doubles*)panel->squares;
    Floats low = panel->low, high = panel->high;
    Doubles first0 = first[0], sum0 = sum[0], squares0 = squares[0];
    Doubles first1 = first[1], sum1 = sum[1], squares1 = squares[1];
#pragma GCC unroll 8
    for (ptrdiff_t row = 0; row < n; ++row) {
        const Floats values = load_values(at + row * stride, format);
        const Doubles left = low_doubles(values) - first0, right = high_doubles(values) - first1;
        low = min_floats(low, values);
        high = max_floats(high, values);
        sum0 += left;
        sum1 += right;
        squares0 = fma_doubles(left, left, squares0);
        squares1 = fma_doubles(right, right, squares1);
    }
    panel->low = low, sum[0] = sum0, squares[0] = squares0;
    panel->high = high, sum[1] = sum1, squares[1] = squares1;
}

INLINE void measure_rows(Rows tile, Format format, Measures* panels) {
    const ptrdiff_t count = panel_count(tile.d);
    ptrdiff_t row = 0;
    for (; row + GROUP_ROWS <= tile.n; row += GROUP_ROWS)
        for (ptrdiff_t p = 0; p < count; ++p)
            measure_group(value_at(tile, format, row, p), tile.stride, GROUP_ROWS, format, panels + p);
    for (; row < tile.n; ++row)
        for (ptrdiff_t p = 0; p < count; ++p)
            measure_group(value_at(tile, format, row, p), 0, 1, format, panels + p);
}

APART void measure(Rows tile, Measures* panels) {
    const ptrdiff_t count = panel_count(tile.d);
    for (ptrdiff_t p = 0; p < count; ++p) {
        const Floats first = load_values(value_at(tile, tile.format, 0, p), tile.format);
        panels[p] = (Measures){.low = first, .high = first};
        ((Doubles*)panels[p].first)[0] = low_doubles(first);
        ((Doubles*)panels[p].first)[1] = high_doubles(first);
    }
    switch (tile.format) {
        FOR_FLOAT_FORMATS(measure_rows(tile, format, panels));
        FOR_BYTE_FORMATS(measure_rows(tile, format, panels));
    }
    for (ptrdiff_t p = 0; p < count; ++p)
        for (int lane = 0; lane < LANES; ++lane) {
            const double sum = panels[p].mean[lane];
            panels[p].mean[lane] = sum / (double)tile.n;
            panels[p].squares[lane] -= sum * panels[p].mean[lane];
        }
}

// Chan's formula, for the mean and the diagonal. The triangle gets its gap·gapᵀ in multiply.h.
FUNCTION void join(Running* running, Measures* panels, ptrdiff_t n, ptrdiff_t d) {
    const double share = (double)n / (double)(running->count + n);
    const double root = sqrt((double)running->count * share);
    const ptrdiff_t count = panel_count(d);
    for (ptrdiff_t p = 0; p < count; ++p) {
        const ptrdiff_t column = first_column(p, d);
        if (!running->count) memcpy(running->anchor + column, panels[p].first, sizeof(Doubles[2]));
        for (int lane = 0; lane < LANES; ++lane)
            panels[p].gap[lane] = (panels[p].first[lane] - running->anchor[column + lane]) +
                                  (panels[p].mean[lane] - running->offset[column + lane]);
    }
    for (ptrdiff_t p = 0; p < count; ++p) {
        const ptrdiff_t column = first_column(p, d);
        for (ptrdiff_t lane = p * LANES - column; lane < LANES; ++lane) {  // not those repeated
            const double gap = panels[p].gap[lane] * root;
            running->offset[column + lane] += panels[p].gap[lane] * share;
            running->squares[column + lane] += panels[p].squares[lane] + gap * gap;
        }
        for (int lane = 0; lane < LANES; ++lane) panels[p].gap[lane] *= root;
    }
    running->count += n;
}

// Rounding errors cancel only if they are spread over many tiles. So a tile is rounded only if,
// in every column, it holds at most this share of the scatter. docs/cpu.md derives the bound.
#define LOUDEST_SHARE (1.0 / 32)

FUNCTION int is_quiet(const Measures* panels, const Running* running, const double* scatter_floor,
                      ptrdiff_t d) {
    int64_t loud = 0;
    for (ptrdiff_t p = 0; p < panel_count(d); ++p) {
        const double* known = scatter_floor + first_column(p, d);
        const double* so_far = running->squares + first_column(p, d);
        for (int lane = 0; lane < LANES; ++lane) {
            const double total = known[lane] > so_far[lane] ? known[lane] : so_far[lane];
            loud |= !(panels[p].squares[lane] <= LOUDEST_SHARE * total);  // NaN is loud
        }
    }
    return !loud;
}
