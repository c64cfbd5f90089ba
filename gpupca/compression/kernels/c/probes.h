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
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    const ptrdiff_t d = book->d, padded = round_up(d, CENTROID_PADDING), count = round_up(book->clusters, PROBE_GROUP);
    const double length = sqrt(dot_of_doubles(query->point, query->point, d));
    // Σ |value| ≤ √d · length, so no sum overflows 32 bits.
    const double step = length * fmax(1 / 32000., sqrt((double)d) / 8e6) + 1e-300;
    for (ptrdiff_t j = 0; j < padded; ++j) {
        const double value = j < d ? query->point[j] : 0;
        query->dealt[j - j % (2 * LANES) + j % 2 * LANES + j % (2 * LANES) / 2] = (float)value;
        query->rounded[j - j % 4 + j % 2 * 2 + j % 4 / 2] = (int16_t)(value / step);
    }
    const float slack = (float)(1.25 * length);  // four deviations of a product's rounding error
    for (ptrdiff_t first = 0; first < count; first += 4 * LANES) {
        const int8_t* values = book->rough_centroids + first / PROBE_GROUP * PROBE_GROUP * padded + first % PROBE_GROUP * 4;
        Words sums[4] = {{0}};
        for (ptrdiff_t j = 0; j < padded; j += 4, values += 4 * PROBE_GROUP) {
            uint32_t pairs[2];
            memcpy(pairs, query->rounded + j, sizeof pairs);
#pragma GCC unroll 4
            for (int v = 0; v < 4; ++v) {
                const Pairs both = (Pairs)load_floats(values + 4 * LANES * v);
                sums[v] = add_pair_products(sums[v], (Words)((Shorts)(both << 8) >> 8), all_words(pairs[0]));
                sums[v] = add_pair_products(sums[v], (Words)((Shorts)both >> 8), all_words(pairs[1]));
            }
        }
        for (int v = 0; v < 4; ++v) {
            const float* terms = book->rank_terms + first + v * LANES;
            const Floats product = __builtin_convertvector((Signed)sums[v], Floats) * (float)step + slack;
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

// −1 if none is left within `reach`.
APART int next_cluster(const Codebook* book, Query* query, double reach) {
    const ptrdiff_t padded = round_up(book->d, CENTROID_PADDING), count = round_up(book->clusters, PROBE_GROUP);
    for (;;) {
        const float low = lowest_of(query->group_ranks, count / PROBE_GROUP);
        if (!(low < INFINITY && low <= reach)) return -1;
        const ptrdiff_t first = place_of(query->group_ranks, low) * PROBE_GROUP, cluster = first + place_of(query->ranks + first, low);
        if (cluster >= book->clusters) return -1;
        if (!isnan(query->cluster_terms[cluster])) return set_rank(query, cluster, INFINITY), (int)cluster;
        const Words* centroid = (const Words*)(book->centroids + cluster * padded);
        const double scale = book->centroid_scales[cluster], stretch = book->rank_terms[2 * count + cluster];
        const double term = book->metric == L2 ? meet_centroid(centroid, (Floats*)query->dealt, padded / (2 * LANES), scale, 1)
                                               : meet_centroid(centroid, (Floats*)query->dealt, padded / (2 * LANES), scale, 0);
        query->cluster_terms[cluster] = isnan(term + query->base) ? INFINITY : term + query->base;
        set_rank(query, cluster, (float)(book->metric == L2 ? term : term + stretch * (term + query->base)));
    }
}
