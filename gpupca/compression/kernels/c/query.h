// What is worked out once for a query: its coordinates and its tables.

typedef struct {
    double length;    // that it was divided by, and that its inner products get back
    double constant;  // of every cost
    double lead, off_axes;  // its coordinate along the lead; its squared distance from the axes
    float* slots;
    uint8_t* tables;
    // S ≤ floor + step · Σ tables + the lesser of `worst_error` and `error_weight` times a block's error
    float floor, step, worst_error, error_weight, largest_sum;
    double* cluster_terms;  // t, for each cluster; NaN until it is needed
    float *ranks, *group_ranks;  // of the clusters still to be probed; the lowest of each PROBE_GROUP
    double base, margin_unit;    // what those leave out; what a margin is measured in
    double largest;  // of the point's values, in size
    int8_t* rounded;
    double* point;
    float *dealt, *float_tables, *values;
    uint8_t* code;
} Query;

INLINE Query query_in(const Codebook* book, char* scratch) {
    Query query = {0};
    query.slots = carve(&scratch, 4 * book->slots), query.values = carve(&scratch, 4 * book->slots);
    query.tables = carve(&scratch, 32 * book->size), query.float_tables = carve(&scratch, 128 * book->size);
    const ptrdiff_t ranks = round_up(book->clusters, PROBE_GROUP);
    query.cluster_terms = carve(&scratch, 8 * (book->clusters + 1)), query.ranks = carve(&scratch, 4 * ranks);
    query.group_ranks = carve(&scratch, 4 * round_up(ranks / PROBE_GROUP, LANES));
    query.rounded = carve(&scratch, round_up(book->d, CENTROID_PADDING));
    query.point = carve(&scratch, 8 * book->d), query.dealt = carve(&scratch, 4 * round_up(book->d, CENTROID_PADDING));
    query.code = memset(carve(&scratch, book->size + 8), 0, (size_t)book->size + 8);
    return query;
}

INLINE double dot_of_doubles(const double* a, const double* b, ptrdiff_t d) {
    Doubles sums[4] = {{0}};
    ptrdiff_t j = 0;
    for (; j + 4 * HALF <= d; j += 4 * HALF)
        for (int v = 0; v < 4; ++v) sums[v] = fma_doubles(((const Doubles*)(a + j))[v], ((const Doubles*)(b + j))[v], sums[v]);
    const Doubles sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double total = 0;
    for (int lane = 0; lane < HALF; ++lane) total += sum[lane];
    for (; j < d; ++j) total += a[j] * b[j];
    return total;
}

// Returns 0 if it is not finite, or has no direction and needs one.
APART int place_query(const Codebook* book, const double* given, Query* query) {
    const ptrdiff_t d = book->d;
    double largest = 0, squares = 0, *point = query->point;
    for (ptrdiff_t j = 0; j < d; ++j) largest = fabs(given[j]) > largest ? fabs(given[j]) : largest;
    query->length = book->metric == L2 || largest == 0 ? 1 : largest;
    for (ptrdiff_t j = 0; j < d; ++j) point[j] = book->metric == L2 ? given[j] - book->centre[j] : given[j] / query->length;
    const double whole = dot_of_doubles(point, point, d);
    if (!(whole < 1e36) || (book->metric == COSINE && whole == 0)) return 0;
    if (book->metric == COSINE) query->length = 1 / sqrt(whole);
    query->constant = book->metric == L2 ? whole : -dot_of_doubles(point, book->centre, d);
    if (book->clusters) {  // then nothing is taken from the sum of their squares, so floats will do
        float* narrow = query->dealt;
        for (ptrdiff_t j = 0; j < d; ++j)
            narrow[j] = (float)point[j], query->largest = fabs(point[j]) > query->largest ? fabs(point[j]) : query->largest;
        for (ptrdiff_t slot = 0; slot < book->slots; ++slot)
            query->slots[slot] = book->spreads[slot] ? (float)dot_of(narrow, (const float*)book->axes + slot * d, d) : 0;
        return 1;
    }
    const double* axes = book->axes;
    for (ptrdiff_t slot = 0; slot < book->slots; ++slot) {
        const double along = book->spreads[slot] ? dot_of_doubles(point, axes + slot * d, d) : 0;
        query->slots[slot] = (float)along, squares += along * along;
    }
    query->lead = dot_of_doubles(point, axes + book->slots * d, d);
    query->off_axes = whole - squares - query->lead * query->lead;
    query->cluster_terms[0] = book->metric == L2 ? -2 * query->lead : -query->lead;
    return 1;
}

APART void build_tables(const Codebook* book, Query* query) {
    float(*tables)[16] = memset(query->float_tables, 0, 128 * (size_t)book->size);
    for (const Piece* piece = book->pieces; piece < book->pieces + book->piece_count; ++piece)
        for (int at = 0; at < 16; at += LANES)
            *(Floats*)(tables[piece->nibble] + at) += load_floats(piece->values + at) * query->slots[piece->slot];
    Floats widest = {0};
    double floor = 0, largest = 0;
    for (ptrdiff_t nibble = 0; nibble < 2 * book->size; ++nibble) {
        Floats* table = (Floats*)tables[nibble];
        Floats lows = table[0];
        for (int v = 1; v < 16 / LANES; ++v) lows = min_floats(lows, table[v]);
        for (uint32_t half = HALF; half; half /= 2) lows = min_floats(lows, permute_floats(lows, count_from(0) ^ half));
        for (int v = 0; v < 16 / LANES; ++v) widest = max_floats(widest, table[v] -= lows);
        floor += lows[0], largest += fabsf(lows[0]);
    }
    float range = 1e-30f, worst = 0, squares = 0;
    for (int lane = 0; lane < LANES; ++lane) range = widest[lane] > range ? widest[lane] : range;
    const float per_unit = 255 / range, *restrict entries = query->float_tables;
    uint8_t* restrict rounded = query->tables;
    for (ptrdiff_t at = 0, count = 32 * book->size; at < count; ++at) rounded[at] = (uint8_t)(int)(entries[at] * per_unit + 0.5f);
    for (ptrdiff_t slot = 0; slot < book->slots; ++slot) {
        const float weight = book->worst_errors[slot] ? fabsf(query->slots[slot]) * book->spreads[slot] : 0;
        worst += weight * book->worst_errors[slot], squares += weight * weight;
    }
    query->step = range / 255, query->floor = (float)floor + query->step * (float)book->size;  // half a step a nibble
    query->worst_error = worst, query->error_weight = sqrtf(squares), query->largest_sum = 2 * (float)largest + worst;
}
