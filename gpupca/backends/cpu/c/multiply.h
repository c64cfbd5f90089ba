// The products of slabs' columns, added to a lower triangle.

// The triangle is made of squares, one for each pair of panels, stored row by row.
typedef double Square[LANES][LANES];

// Panels on a side of a block. A block's float64 sums (128 KiB) and a slab's panels for both its
// sides (as much again) stay in the second-level cache while every slab is added to it.
enum { BLOCK_PANELS = 128 / LANES };

// The rows that will be measured next. They are fetched a few lines at a time between products,
// when the memory bus would otherwise be idle.
typedef struct {
    const char* at;
    ptrdiff_t lines, lines_a_run;
} Ahead;

INLINE ptrdiff_t square_index(ptrdiff_t i, ptrdiff_t j) { return i * (i + 1) / 2 + j; }

INLINE Words add_products(Words sums, Words a, Words b, Kind kind) {
    if (kind == FLOATS) return (Words)fma_floats((Floats)a, (Floats)b, (Floats)sums);
    return add_pair_products(sums, a, b);
}

INLINE Doubles sum_to_doubles(const Words* sums, int half, Kind kind) {
    const uint32_t* part = (const uint32_t*)sums + half * HALF;
    return kind == FLOATS ? widen_floats(part) : widen_words(part);
}

// Half of the columns of `left`, from `first`, times all those of `wide` panels from `right`.
// The sums fill half of the registers.
INLINE void multiply_strip(const Panel* left, int first, const Panel* right, int wide,
                           ptrdiff_t steps, Kind kind, Square* squares, Ahead* ahead) {
    Words sums[HALF][2] = {{{0}}};
    // Each run asks for its share of the strip's float64 sums, and of the rows ahead.
    const char *totals = (const char*)squares[0][first], *next = ahead->at;
    const ptrdiff_t lines = at_most(ahead->lines_a_run, ahead->lines / (STEPS / RUN));
    for (ptrdiff_t step = 0; step < steps; step += RUN, totals += sizeof(Square) / 2 / (STEPS / RUN)) {
        for (int v = 0; v < wide; ++v) __builtin_prefetch(totals + v * sizeof(Square));
        for (ptrdiff_t line = 0; line < lines; ++line, next += LINE) __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 8
        for (int s = 0; s < RUN; ++s) {
            const uint32_t* lefts = (const uint32_t*)(left->words + step + s) + first;
#pragma GCC unroll 8
            for (int i = 0; i < HALF; ++i) {
                const Words a = all_words(lefts[i]);
#pragma GCC unroll 2
                for (int v = 0; v < wide; ++v) {
                    sums[i][v] = add_products(sums[i][v], a, right[v].words[step + s], kind);
                    // Or the compiler would reorder the run's additions, and run out of registers.
                    PIN(sums[i][v]);
                }
            }
        }
    }
    ahead->lines -= (next - ahead->at) / LINE;
    ahead->at = next;

    Words spilled[HALF][2];
#pragma GCC unroll 8
    for (int i = 0; i < HALF; ++i)
#pragma GCC unroll 2
        for (int v = 0; v < wide; ++v) spilled[i][v] = sums[i][v];
#pragma GCC unroll 1
    for (int i = 0; i < HALF; ++i) {
        const Doubles unit = all_doubles(left->unit[first + i]), gap = all_doubles(left->gap[first + i]);
#pragma GCC unroll 4
        for (int k = 0; k < 2 * wide; ++k) {
            const int v = k / 2, half = k % 2;
            Doubles* total = (Doubles*)squares[v][first + i] + half;
            Doubles added = sum_to_doubles(&spilled[i][v], half, kind);
            if (kind == EXACT) {
                const Doubles rest = all_doubles(left->rest[first + i]);
                added = fma_doubles(-rest, ((const Doubles*)right[v].rest)[half], added) + *total;
            } else {
                added = fma_doubles(added * ((const Doubles*)right[v].unit)[half], unit, *total);
            }
            *total = fma_doubles(gap, ((const Doubles*)right[v].gap)[half], added);
        }
    }
}

// The block whose first panels are `top` and `side`. Two panels on its side stay in the
// first-level cache while the others pass by.
INLINE void multiply_block(Slab slab, Kind kind, ptrdiff_t top, ptrdiff_t side, ptrdiff_t count,
                           Square* triangle, Ahead* ahead) {
    const ptrdiff_t bottom = at_most(top + BLOCK_PANELS, count);
    for (ptrdiff_t j = side; j < at_most(side + BLOCK_PANELS, count); j += 2)
        for (ptrdiff_t i = j > top ? j : top; i < bottom; ++i)
            for (int first = 0; first < LANES; first += HALF) {
                const Panel *left = slab.panels + i, *right = slab.panels + j;
                Square* squares = triangle + square_index(i, j);
                if (i == j)
                    multiply_strip(left, first, right, 1, slab.steps, kind, squares, ahead);
                else
                    multiply_strip(left, first, right, 2, slab.steps, kind, squares, ahead);
            }
}

// Just before a block is added to, so that the copy is what brings it into cache.
INLINE void copy_block(const Square* from, Square* to, ptrdiff_t top, ptrdiff_t side, ptrdiff_t count) {
    for (ptrdiff_t i = top; i < at_most(top + BLOCK_PANELS, count); ++i) {
        const ptrdiff_t first = square_index(i, side), squares = at_most(BLOCK_PANELS, i + 1 - side);
        memcpy(to + first, from + first, (size_t)squares * sizeof(Square));
    }
}

APART void multiply(const Slab* slabs, int slab_count, ptrdiff_t d, Job job, const Running* running,
                    Rows next) {
    Square* triangle = (Square*)running->triangle;
    const ptrdiff_t count = panel_count(d), row_bytes = d * value_size(next.format);
    const ptrdiff_t runs = slab_count * square_index(count, 0) * (STEPS / RUN) / job.parts + 1;
    Ahead ahead = {next.data, next.stride == row_bytes ? next.n * row_bytes / LINE : 0, 0};
    ahead.lines_a_run = (ahead.lines + runs - 1) / runs;
    ptrdiff_t block = 0;
    for (ptrdiff_t top = 0; top < count; top += BLOCK_PANELS)
        for (ptrdiff_t side = 0; side <= top; side += BLOCK_PANELS) {
            if (block++ % job.parts != job.part) continue;
            if (running->start) copy_block((const Square*)running->start, triangle, top, side, count);
            for (const Slab* slab = slabs; slab < slabs + slab_count; ++slab)
                if (slab->kind == ROUNDED)
                    multiply_block(*slab, ROUNDED, top, side, count, triangle, &ahead);
                else if (slab->kind == EXACT)
                    multiply_block(*slab, EXACT, top, side, count, triangle, &ahead);
                else
                    multiply_block(*slab, FLOATS, top, side, count, triangle, &ahead);
        }
}

FUNCTION ptrdiff_t triangle_size(ptrdiff_t d) {
    return square_index(panel_count(d), 0) * LANES * LANES;
}

// Where panels overlap, the later one's entries stand. Both hold the same sums.
FUNCTION void unfold(const double* triangle, const double* gaps, ptrdiff_t gap_count, ptrdiff_t d,
                     double* scatter) {
    for (ptrdiff_t p = 0; p < panel_count(d); ++p)
        for (ptrdiff_t q = 0; q <= p; ++q) {
            const ptrdiff_t top = first_column(p, d), side = first_column(q, d);
            Square square;
            memcpy(square, ((const Square*)triangle)[square_index(p, q)], sizeof square);
            for (const double* gap = gaps; gap < gaps + gap_count * d; gap += d)
                for (int i = 0; i < LANES; ++i)
                    for (int j = 0; j < LANES; ++j) square[i][j] += gap[top + i] * gap[side + j];
            for (int i = 0; i < LANES; ++i)
                for (ptrdiff_t j = 0; j < at_most(LANES, top + i - side + 1); ++j)
                    scatter[(top + i) * d + side + j] = square[i][j];
            for (int j = 0; j < LANES; ++j)
                for (ptrdiff_t i = side + j > top ? side + j - top : 0; i < LANES; ++i)
                    scatter[(side + j) * d + top + i] = square[i][j];
        }
}
