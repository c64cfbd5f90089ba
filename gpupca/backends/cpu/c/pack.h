// The second pass over a tile: centre it, scale it, and lay it out for multiply.h.

// A slab is STEPS words of each column. A word holds two rows as 16-bit integers, or one row as a
// float, so a tile makes one slab of integers or two of floats.
// Its length is made up with zeros to a whole number of runs, which multiply.h unrolls.
enum { STEPS = TILE_ROWS / 2, RUN = 8 };

typedef enum {
    ROUNDED,  // integers, to which each column was scaled and rounded
    EXACT,    // integers that came from bytes
    FLOATS,
} Kind;

// One panel of a slab, which adds unitᵢ·unitⱼ·Σ wordᵢ·wordⱼ + gapᵢ·gapⱼ − restᵢ·restⱼ to the scatter.
typedef struct {
    Words words[STEPS];
    double unit[LANES], gap[LANES];
    double rest[LANES];  // EXACT only: √n times what an integer shift left of the mean
} Panel;

typedef struct {
    Panel* panels;
    ptrdiff_t steps;
    Kind kind;
} Slab;

// A column becomes (x·power − pivot)·scale + bias. The power of two brings it near 1 exactly,
// so that nothing later overflows or is subnormal.
typedef struct {
    Floats power, pivot, scale, bias;
    Words phase;    // of the dither
    Words squares;  // of the rounded column
} Scaling;

// By Cauchy-Schwarz, no sum of products of columns of this length leaves int32. Rounding adds
// under 1 to each of 256 values, so under 16 to the length, and (46,300 + 16)² < 2³¹.
#define LONGEST 46300.0
#define LARGEST 32760.0  // of any one value, which must stay within int16
#define FRACTION 65536.0  // values are rounded in fixed point, with 16 bits below the point

INLINE Words hash(Words x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;  // MurmurHash3's constants
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// 2⁻ᵉ, where 2ᵉ is within a factor of 2 of the largest magnitude, and both are normal floats.
INLINE Floats inverse_power(const Measures* panel) {
    const Floats largest = max_floats(-panel->low, panel->high);
    const Floats normal = min_floats(max_floats(largest, all_floats(0x1p-126f)), all_floats(0x1p126f));
    return (Floats)((254u << 23) - ((Words)normal & 0x7f800000u));
}

INLINE void choose_scaling(const Measures* panel, Kind kind, ptrdiff_t n, Scaling* scaling,
                           Panel* into) {
    float power[LANES], low[LANES], high[LANES], pivot[LANES], scale[LANES], bias[LANES];
    const Floats powers = kind == EXACT ? all_floats(1) : inverse_power(panel);
    memcpy(power, &powers, sizeof power);
    memcpy(low, &panel->low, sizeof low);
    memcpy(high, &panel->high, sizeof high);
    for (int lane = 0; lane < LANES; ++lane) {
        const double first = panel->first[lane], mean = panel->mean[lane], p = power[lane];
        pivot[lane] = kind == EXACT ? (float)rint(first + mean) : (float)((first + mean) * p);
        const double rest = (first * p - pivot[lane]) + mean * p;
        double factor = 1;
        if (kind == ROUNDED) {
            const double below = mean - (low[lane] - first), above = (high[lane] - first) - mean;
            const double by_size = (below > above ? below : above) * (1 / LARGEST);
            const double by_length = sqrt(panel->squares[lane]) * (1 / LONGEST);
            const double step = (by_size > by_length ? by_size : by_length) * p;
            factor = step > 0 ? FRACTION / step : 0;
        }
        scale[lane] = (float)factor;
        bias[lane] = (float)(-rest * factor);
        if (kind != ROUNDED) into->unit[lane] = 1 / p;
        if (kind == EXACT) into->rest[lane] = rest * sqrt((double)n);
        into->gap[lane] = panel->gap[lane];
    }
    scaling->power = powers;
    memcpy(&scaling->pivot, pivot, sizeof pivot);
    memcpy(&scaling->scale, scale, sizeof scale);
    memcpy(&scaling->bias, bias, sizeof bias);
    scaling->squares = (Words){0};
}

INLINE Floats scaled(const char* at, Format format, Kind kind, const Scaling* scaling) {
    const Floats values = load_values(at, format);
    if (kind == EXACT) return values - scaling->pivot;
    const Floats centred = fma_floats(values, scaling->power, -scaling->pivot);
    if (kind == FLOATS) return centred + scaling->bias;
    return fma_floats(centred, scaling->scale, scaling->bias);
}

// Two rows, or one and zeros. Each value is rounded up with a chance equal to its fraction, so
// that repeated values do not all err the same way.
INLINE Words paired(Floats even, Floats odd, Kind kind, Words dither) {
    const Words low = round_to_words(even), high = round_to_words(odd);
    if (kind == EXACT) return (low & 0xffffu) | high << 16;
    return (low + (dither & 0xffffu)) >> 16 | ((high + (dither >> 16)) & 0xffff0000u);
}

// `n` rows of one panel, where `n` is 1 or even.
INLINE void pack_group(const char* at, ptrdiff_t stride, int n, Format format, Kind kind,
                       const uint32_t* dither, Scaling* scaling, Words* words) {
    Scaling own = *scaling;  // a copy, which the stores below cannot alias
#pragma GCC unroll 8
    for (int row = 0; row < n; row += kind == FLOATS ? 1 : 2) {
        const Floats even = scaled(at + row * stride, format, kind, &own);
        if (kind == FLOATS) {
            words[row] = (Words)even;
            continue;
        }
        const Floats odd = n > 1 ? scaled(at + (row + 1) * stride, format, kind, &own) : (Floats){0};
        const Pairs noise = (Pairs)((Words){0} + dither[row / 2]) + (Pairs)own.phase;
        const Words pair = words[row / 2] = paired(even, odd, kind, (Words)noise);
        if (kind == ROUNDED) own.squares = add_pair_products(own.squares, pair, pair);
    }
    if (kind == ROUNDED) scaling->squares = own.squares;
}

// From `row`, as many whole groups of `n` rows as there are. Returns the row after them.
INLINE ptrdiff_t pack_groups(Rows tile, ptrdiff_t row, int n, Format format, Kind kind,
                             const uint32_t* dither, Scaling* scalings, const Slab* slabs) {
    for (; row + n <= tile.n; row += n) {
        const size_t step = (size_t)row / (kind == FLOATS ? 1 : 2);
        Panel* panels = slabs[step / STEPS].panels;
        for (ptrdiff_t p = 0; p < panel_count(tile.d); ++p)
            pack_group(value_at(tile, format, row, p), tile.stride, n, format, kind,
                       dither + row / 2, scalings + p, panels[p].words + step % STEPS);
    }
    return row;
}

INLINE void pack_rows(Rows tile, Format format, Kind kind, const uint32_t* dither,
                      Scaling* scalings, const Slab* slabs) {
    ptrdiff_t row = pack_groups(tile, 0, GROUP_ROWS, format, kind, dither, scalings, slabs);
    row = pack_groups(tile, row, 2, format, kind, dither, scalings, slabs);
    pack_groups(tile, row, 1, format, kind, dither, scalings, slabs);
}

APART void pack_any_rows(Rows tile, Kind kind, const uint32_t* dither, Scaling* scalings,
                         const Slab* slabs) {
    switch (tile.format) {
        FOR_BYTE_FORMATS(pack_rows(tile, format, EXACT, dither, scalings, slabs));
        FOR_FLOAT_FORMATS(kind == ROUNDED ? pack_rows(tile, format, ROUNDED, dither, scalings, slabs)
                                          : pack_rows(tile, format, FLOATS, dither, scalings, slabs));
    }
}

// The unit that gives a rounded column its true length, so that variances carry no rounding.
INLINE void restore_length(const Measures* panel, const Scaling* scaling, Panel* into) {
    int32_t squares[LANES];
    memcpy(squares, &scaling->squares, sizeof squares);
    for (int lane = 0; lane < LANES; ++lane)
        into->unit[lane] = sqrt(panel->squares[lane] / (squares[lane] > 0 ? squares[lane] : 1));
}

FUNCTION void close_slab(Slab* slab, Kind kind, ptrdiff_t steps, ptrdiff_t count) {
    for (; steps % RUN; ++steps)
        for (ptrdiff_t p = 0; p < count; ++p) slab->panels[p].words[steps] = (Words){0};
    slab->kind = kind;
    slab->steps = steps;
}

// Returns the number of slabs that it filled.
INLINE int pack(Rows tile, Kind kind, uint64_t first_row, const Measures* measures,
                Scaling* scalings, Slab* slabs) {
    const ptrdiff_t count = panel_count(tile.d);
    // The dither is a random number for each row, plus a random phase for each column.
    const uint32_t seed = hash(count_from((uint32_t)first_row) + hash(count_from(first_row >> 32)))[0];
    uint32_t dither[STEPS];
    for (uint32_t step = 0; step < STEPS; step += LANES) {
        const Words noise = hash(count_from(seed + step));
        memcpy(dither + step, &noise, sizeof noise);
    }
    for (ptrdiff_t p = 0; p < count; ++p) {
        choose_scaling(measures + p, kind, tile.n, scalings + p, slabs->panels + p);
        scalings[p].phase = hash(count_from(seed + STEPS + (uint32_t)first_column(p, tile.d)));
    }
    pack_any_rows(tile, kind, dither, scalings, slabs);
    if (kind == ROUNDED)
        for (ptrdiff_t p = 0; p < count; ++p)
            restore_length(measures + p, scalings + p, slabs->panels + p);

    const ptrdiff_t steps = kind == FLOATS ? tile.n : (tile.n + 1) / 2;
    close_slab(slabs, kind, at_most(steps, STEPS), count);
    if (steps <= STEPS) return 1;
    close_slab(slabs + 1, kind, steps - STEPS, count);
    for (ptrdiff_t p = 0; p < count; ++p) {
        memcpy(slabs[1].panels[p].unit, slabs[0].panels[p].unit, sizeof(double[LANES]));
        memset(slabs[1].panels[p].gap, 0, sizeof(double[LANES]));
    }
    return 2;
}
