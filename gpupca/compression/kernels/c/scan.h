// The nearest codes to a query. Tables give each row a lower bound on its cost, and only a row whose
// bound could beat the kth best so far is decoded. So the hits are those of an exact scan.

#include "decode.h"
#include "blocks.h"
#include "query.h"
#include "probes.h"

#define ROUNDING 4e-6f  // of the sizes of a bound's terms; it covers float32's in both ways of scoring

// Of equal costs, the later row is worse.
INLINE int is_worse(Hits hits, ptrdiff_t at, double cost, int64_t row) {
    return hits.costs[at] > cost || (hits.costs[at] == cost && hits.rows[at] > row);
}

// The hits are a heap with the worst on top.
APART void replace_worst(Hits hits, ptrdiff_t k, double cost, int64_t row) {
    ptrdiff_t at = 0;
    for (ptrdiff_t child; (child = 2 * at + 1) < k; at = child) {
        child += child + 1 < k && is_worse(hits, child + 1, hits.costs[child], hits.rows[child]);
        if (!is_worse(hits, child, cost, row)) break;
        hits.costs[at] = hits.costs[child], hits.rows[at] = hits.rows[child];
    }
    hits.costs[at] = cost, hits.rows[at] = row;
}

// Worst first, which is still a heap.
INLINE void sort_hits(Hits hits, ptrdiff_t k) {
    for (ptrdiff_t last = k - 1; last > 0; --last) {
        const double cost = hits.costs[last];
        const int64_t row = hits.rows[last];
        hits.costs[last] = hits.costs[0], hits.rows[last] = hits.rows[0];
        replace_worst(hits, last, cost, row);
    }
    for (ptrdiff_t low = 0, high = k - 1; low < high; ++low, --high) {
        const double cost = hits.costs[low];
        const int64_t row = hits.rows[low];
        hits.costs[low] = hits.costs[high], hits.rows[low] = hits.rows[high], hits.costs[high] = cost, hits.rows[high] = row;
    }
}

APART double exact_cost(const Codebook* book, const Query* query, const uint8_t* bytes) {
    for (ptrdiff_t byte = 0, size = book->size; byte < size; ++byte) query->code[byte] = bytes[byte * BLOCK_ROWS];
    const Terms terms = decode(book, query->code, query->values);
    const double term = query->cluster_terms[terms.cluster];
    if (book->metric != L2) {
        const double sum = dot_of(query->slots, query->values, book->slots);
        return query->length * (query->constant + terms.weight * term - terms.scale * sum);
    }
    // Differences first, since ‖c‖² − 2q·c cancels where both are far from the centre.
    Floats sums = {0};
    for (ptrdiff_t at = 0; at < book->slots; at += LANES) {
        const Floats point = load_floats(query->slots + at), value = load_floats(query->values + at) * (float)terms.factor;
        if (book->clusters) sums = fma_floats(value, value - 2 * (point - load_floats(book->centroid_slots + terms.cluster * book->slots + at)), sums);
        else sums = fma_floats(point - value, point - value, sums);
    }
    const double lead_gap = query->lead - terms.lead;
    return total_of(sums) + (book->clusters ? term : query->off_axes + lead_gap * lead_gap);
}

INLINE int64_t row_at(const Segment* segment, ptrdiff_t at) { return segment->first_row + (segment->rows ? segment->rows[at] : at); }

INLINE Floats sizes_of(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

// What a bound must be below, for its row to have a chance.
INLINE float limit_for(const Query* query, double worst) {
    const double limit = worst / query->length - query->constant;
    return (float)(limit + ROUNDING * fabs(limit) + 1e-14 * fabs(query->constant) + 1e-37);
}

// Returns the number of the cluster's rows that are allowed.
APART ptrdiff_t scan_cluster(const Codebook* book, const Search* search, const Segment* segment, const Query* query,
                             int cluster, Hits hits) {
    const ptrdiff_t start = segment->starts[cluster], stop = segment->starts[cluster + 1];
    const float term = (float)query->cluster_terms[cluster];
    float limit = limit_for(query, hits.costs[0]);
    ptrdiff_t seen = 0;
    for (ptrdiff_t first = start - start % BLOCK_ROWS; first < stop && start < stop; first += BLOCK_ROWS) {
        const int low = first < start ? (int)(start - first) : 0, high = (int)at_most(stop - first, BLOCK_ROWS);
        uint64_t wanted = (UINT64_MAX >> (64 - high)) & (UINT64_MAX << low);
        for (int row = low; search->allowed && row < high; ++row) {
            const uint64_t number = (uint64_t)row_at(segment, first + row);
            wanted ^= (uint64_t)!(number < (uint64_t)search->allowed_count && search->allowed[number]) << row;
        }
        if (!wanted) continue;
        seen += __builtin_popcountll(wanted);
        const uint8_t* block = segment->blocks + first * book->size;
        const float by_length = query->error_weight * segment->errors[first / BLOCK_ROWS];
        const float floor = query->floor + (by_length < query->worst_error ? by_length : query->worst_error);
        Floats bounds[4];
        sum_tables(book, block, query->tables, bounds);
        uint64_t hopeful = 0;
#pragma GCC unroll 4
        for (int v = 0; v < 4; ++v) {
            const ptrdiff_t at = first + v * LANES;
            // Not below 0, since a rough scale is too large.
            const Floats sum = max_floats(bounds[v] * query->step + floor, (Floats){0}) + ROUNDING * query->largest_sum;
            const Floats own = load_floats(segment->weights + at) * term, bias = segment->biases ? load_floats(segment->biases + at) : (Floats){0};
            bounds[v] = own + bias - load_floats(segment->scales + at) * sum - ROUNDING * (sizes_of(own) + sizes_of(bias));
            hopeful |= (uint64_t)lanes_below(bounds[v], limit) << v * LANES;
        }
        for (hopeful &= wanted; hopeful; hopeful &= hopeful - 1) {
            const int row = __builtin_ctzll(hopeful);
            if (!(((float*)bounds)[row] < limit)) continue;
            const double cost = exact_cost(book, query, block + byte_of_row(row));
            if (!is_worse(hits, 0, cost, row_at(segment, first + row))) continue;
            replace_worst(hits, search->k, cost, row_at(segment, first + row));
            limit = limit_for(query, hits.costs[0]);
        }
    }
    return seen;
}

// Goes on from the hits that it is given. Returns 0 for a query that cannot be scored.
FUNCTION int scan(const Codebook* book, const Search* search, const double* point, Hits hits, char* scratch) {
    Query query = query_in(book, scratch);
    if (!place_query(book, point, &query)) return 0;
    build_tables(book, &query);
    if (book->clusters) rank_centroids(book, &query);
    ptrdiff_t probed = 0;
    for (int cluster = book->clusters ? next_cluster(book, search, &query, INFINITY) : 0; cluster >= 0;) {
        ptrdiff_t seen = 0;
        for (ptrdiff_t at = 0; at < search->segment_count; ++at) seen += scan_cluster(book, search, search->segments + at, &query, cluster, hits);
        if (!book->clusters) break;
        probed += seen > 0;  // a cluster with no row to offer does not count
        cluster = next_cluster(book, search, &query, probed < search->probes ? INFINITY : reach_of(book, &query, hits.costs[0], search->margin));
    }
    sort_hits(hits, search->k);
    return 1;
}
