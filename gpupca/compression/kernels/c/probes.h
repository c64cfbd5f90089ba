// The clusters in order of rank: the cost of the centroid, stretched to the length of its rows.
// All are ranked by 8-bit copies, a little too low. One is ranked exactly when it comes to the top.

// A word of a centroid holds two values, so the query's even and odd ones are dealt out apart.
INLINE double meet_centroid(const Words* centroid, const Floats* dealt, ptrdiff_t vectors, double scale, int is_l2) {
    const Floats unit = all_floats((float)(-scale / 65536));
    Floats sums[4] = {{0}};
    for (ptrdiff_t at = 0; at < vectors; at += 2)
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
            if (2 * LANES == CENTROID_PADDING && at + v == vectors) break;
            const Words words = (Words)load_floats(centroid + at + v), halves[2] = {words << 16, words & 0xffff0000};
#pragma GCC unroll 2
            for (int h = 0; h < 2; ++h) {
                const Floats value = __builtin_convertvector((Signed)halves[h], Floats), point = dealt[2 * (at + v) + h];
                const Floats gap = fma_floats(value, unit, point);
                sums[2 * v + h] = is_l2 ? fma_floats(gap, gap, sums[2 * v + h]) : fma_floats(value, point, sums[2 * v + h]);
            }
        }
    return total_of((sums[0] + sums[1]) + (sums[2] + sums[3])) * (is_l2 ? 1 : -scale / 65536);
}

INLINE float lowest_of(const float* values, ptrdiff_t count) {
    Floats lows = all_floats(INFINITY);
    for (ptrdiff_t at = 0; at < count; at += LANES) lows = min_floats(load_floats(values + at), lows);
    for (uint32_t half = HALF; half; half /= 2) lows = min_floats(lows, permute_floats(lows, count_from(0) ^ half));
    return lows[0];
}

// Of the first value that is not above `low`. There must be one.
INLINE ptrdiff_t place_of(const float* values, float low) {
    for (ptrdiff_t at = 0;; at += LANES) {
        const unsigned lanes = lanes_below((Floats)((Words)(load_floats(values + at) <= low) & 0xbf800000), 0);  // −1 or 0
        if (lanes) return at + __builtin_ctz(lanes);
    }
}

INLINE void set_rank(Query* query, ptrdiff_t cluster, float rank) {
    query->ranks[cluster] = rank;
    query->group_ranks[cluster / PROBE_GROUP] = lowest_of(query->ranks + cluster / PROBE_GROUP * PROBE_GROUP, PROBE_GROUP);
}

APART void rank_centroids(const Codebook* book, Query* query) {
    const ptrdiff_t d = book->d, padded = round_up(d, CENTROID_PADDING), count = round_up(book->clusters, PROBE_GROUP);
    const double length = sqrt(dot_of_doubles(query->point, query->point, d));
    // Σ |value| ≤ √d · length, so no sum overflows 32 bits.
    const double step = fmax(query->largest / 63, length * sqrt((double)d) / 4e6) + 1e-300, per_step = 1 / step;
    uint32_t offset = 0;  // for the 128 that makes a centroid's values unsigned
    for (ptrdiff_t j = 0; j < padded; ++j) {
        const double value = j < d ? query->point[j] : 0;
        query->dealt[j - j % (2 * LANES) + j % 2 * LANES + j % (2 * LANES) / 2] = (float)value;
        offset -= 128u * (uint32_t)(query->rounded[j] = (int8_t)((int)(value * per_step + 64.5) - 64));
    }
    for (ptrdiff_t first = 0; first < count; first += 4 * LANES) {
        const uint8_t* values = book->rough_centroids + first * padded;
        Words sums[4] = {all_words(offset), all_words(offset), all_words(offset), all_words(offset)};
#pragma GCC unroll 2
        for (ptrdiff_t j = 0; j < padded; j += 4, values += 16 * LANES) {
            uint32_t quad;
            memcpy(&quad, query->rounded + j, sizeof quad);
#pragma GCC unroll 4
            for (int v = 0; v < 4; ++v) sums[v] = add_quad_products(sums[v], (Words)load_floats(values + 4 * LANES * v), all_words(quad));
        }
        for (int v = 0; v < 4; ++v) {
            const float* terms = book->rank_terms + first + v * LANES;
            // The two lengths, each times the other's step, cover 3.5 deviations of the rounding errors.
            const Floats product = (__builtin_convertvector((Signed)sums[v], Floats) + load_floats(terms + 3 * count)) * (float)step + (float)length;
            *(Floats*)(query->ranks + first + v * LANES) =
                load_floats(terms) + load_floats(terms + count) * product + load_floats(terms + 2 * count) * (float)query->constant;
        }
    }
    for (ptrdiff_t group = 0; group < round_up(count / PROBE_GROUP, LANES); ++group)
        query->group_ranks[group] = group < count / PROBE_GROUP ? lowest_of(query->ranks + group * PROBE_GROUP, PROBE_GROUP) : INFINITY;
    for (ptrdiff_t cluster = 0; cluster < book->clusters; ++cluster) query->cluster_terms[cluster] = NAN;
    query->base = book->metric == L2 ? 0 : query->constant, query->constant = 0;
    // A cosine varies among the rows as much as the unit query differs from their mean.
    const double from_mean = 1 + 2 * query->base / length + dot_of_doubles(book->centre, book->centre, d);
    query->margin_unit = length * (book->metric == COSINE ? sqrt(fmax(from_mean, 1e-12)) : 1);
}

// The highest rank that is worth probing, given the kth cost so far. For l2 a margin is a factor.
INLINE double reach_of(const Codebook* book, const Query* query, double cost, double margin) {
    if (cost == INFINITY) return INFINITY;
    if (book->metric == L2) return fabs(cost) * margin;
    return cost / query->length - query->base + query->margin_unit * margin;
}

INLINE void fetch_ahead(const void* start, ptrdiff_t bytes) {
    for (ptrdiff_t at = 0; at < bytes; at += LINE) __builtin_prefetch((const char*)start + at, 0, 2);
}

// −1 if none is left within `reach`.
INLINE ptrdiff_t lowest_cluster(const Codebook* book, const Query* query, double reach) {
    const float low = lowest_of(query->group_ranks, round_up(book->clusters, PROBE_GROUP) / PROBE_GROUP);
    if (!(low < INFINITY && low <= reach)) return -1;
    const ptrdiff_t first = place_of(query->group_ranks, low) * PROBE_GROUP, cluster = first + place_of(query->ranks + first, low);
    return cluster < book->clusters ? cluster : -1;
}

// Takes it from the ranks. What the next few will need is fetched meanwhile.
APART int next_cluster(const Codebook* book, const Search* search, Query* query, double reach) {
    const ptrdiff_t padded = round_up(book->d, CENTROID_PADDING), count = round_up(book->clusters, PROBE_GROUP);
    for (ptrdiff_t cluster; (cluster = lowest_cluster(book, query, reach)) >= 0;) {
        if (!isnan(query->cluster_terms[cluster])) {
            set_rank(query, cluster, INFINITY);
            const ptrdiff_t next = lowest_cluster(book, query, reach);
            if (next >= 0 && isnan(query->cluster_terms[next])) fetch_ahead(book->centroids + next * padded, 2 * padded);
            return (int)cluster;
        }
        for (const Segment* own = search->segments; own < search->segments + at_most(search->segment_count, 1); ++own) {
            const ptrdiff_t first = own->starts[cluster] - own->starts[cluster] % BLOCK_ROWS;
            fetch_ahead(own->blocks + first * book->size, 8 * LINE);
            fetch_ahead(own->weights + first, 4 * BLOCK_ROWS), fetch_ahead(own->scales + first, 4 * BLOCK_ROWS);
        }
        const Words* centroid = (const Words*)(book->centroids + cluster * padded);
        const double scale = book->centroid_scales[cluster], stretch = book->rank_terms[2 * count + cluster];
        const double term = book->metric == L2 ? meet_centroid(centroid, (Floats*)query->dealt, padded / (2 * LANES), scale, 1)
                                               : meet_centroid(centroid, (Floats*)query->dealt, padded / (2 * LANES), scale, 0);
        query->cluster_terms[cluster] = isnan(term + query->base) ? INFINITY : term + query->base;
        set_rank(query, cluster, (float)(book->metric == L2 ? term : term + stretch * (term + query->base)));
    }
    return -1;
}
