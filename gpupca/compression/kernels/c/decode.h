// One code, exactly: its coordinates, and the terms of its cost.

// Hands out aligned parts of a scratch of `scratch_bytes`.
INLINE void* carve(char** scratch, ptrdiff_t bytes) {
    char* start = *scratch + -(uintptr_t)*scratch % LINE;
    *scratch = start + bytes;
    return start;
}

// At least 57 bits from `start`. A code must have 8 bytes of room after it.
INLINE uint64_t bits_from(const uint8_t* code, int start) {
    uint64_t word;
    memcpy(&word, code + start / 8, sizeof word);
    return word >> start % 8;
}

INLINE int field_at(const uint8_t* code, int start, int bits) { return (int)(bits_from(code, start) & ((1u << bits) - 1)); }

INLINE double total_of(Floats values) {
    for (int half = HALF; half; half /= 2)
        for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
    return values[0];
}

INLINE double dot_of(const float* a, const float* b, ptrdiff_t count) {
    Floats sums[4] = {{0}};
    ptrdiff_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES)
        for (int v = 0; v < 4; ++v) sums[v] = fma_floats(load_floats(a + at + v * LANES), load_floats(b + at + v * LANES), sums[v]);
    for (; at + LANES <= count; at += LANES) sums[0] = fma_floats(load_floats(a + at), load_floats(b + at), sums[0]);
    double total = total_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; at < count; ++at) total += a[at] * b[at];
    return total;
}

// A slot with no field has a spread of 0, so whatever is looked up for it does no harm.
INLINE void decode_slots(const Codebook* book, const uint8_t* code, float* restrict values) {
    const float* spreads = book->spreads;
    for (const Run* run = book->runs; run < book->runs + book->run_count; ++run) {
        const int bits = run->bits, each = fields_a_vector(bits, LANES), stop = run->start + bits * run->count;
        const float* levels = book->levels + (1 << bits);
        if (bits > WIDEST_PERMUTED) {
            const ptrdiff_t slots = round_up(run->count, LANES);
            *(Floats*)(values + slots - LANES) = (Floats){0};
            for (int f = 0; f < run->count; ++f) values[f] = levels[field_at(code, run->start + f * bits, bits)] * spreads[f];
            values += slots, spreads += slots;
            continue;
        }
        const Words mask = all_words((1u << bits) - 1), shifts = count_from(0) * (uint32_t)bits & 31;
        // A small table is repeated along a register, so that its places need no mask.
        const Floats low = gather_floats(levels, count_from(0) & mask), high = load_floats(levels + LANES);
        for (int start = run->start; start < stop; start += each * bits, values += LANES, spreads += LANES) {
            const Words fields = shift_right(all_words((uint32_t)bits_from(code, start)), shifts);
            Floats level = permute_floats(low, fields);
            if (1 << bits == 2 * LANES) {
                const Words is_high = (Words)((fields & LANES) != 0);
                level = (Floats)(((Words)level & ~is_high) | ((Words)permute_floats(high, fields) & is_high));
            } else if (1 << bits > LANES) {
                level = gather_floats(levels, fields & mask);
            }
            *(Floats*)values = level * load_floats(spreads);
        }
    }
}

typedef struct {
    int cluster;
    double lead, factor;  // the values are multiplied by the factor
    double weight, scale, bias;  // as in a Segment
} Terms;

// `squares` is Σ value². Given a lower bound for it, the cost that the terms give is one too.
INLINE Terms terms_of(const Codebook* book, const uint8_t* code, double squares, const float* values) {
    const int* bits = book->head_bits;
    const int first = field_at(code, 0, bits[0]), last = bits[1] ? field_at(code, bits[0], bits[1]) : first;
    const double length = book->lengths ? book->lengths[last] : sqrt(squares);
    const double factor = book->lengths ? length / sqrt(squares > 1e-30 ? squares : 1e-30) : 1;
    if (!book->clusters) {
        const double lead = book->leads ? book->leads[first] : 0;
        return (Terms){0, lead, factor, lead, book->metric == L2 ? 2 * factor : factor, lead * lead + length * length};
    }
    if (book->metric == INNER_PRODUCT && !(book->unit_step && last % book->unit_step == 0))
        return (Terms){first, 0, factor, 1, factor, 0};
    const double added = length * length + 2 * factor * dot_of(book->centroid_slots + first * book->slots, values, book->slots);
    if (book->metric == L2) return (Terms){first, 0, factor, 1, 2 * factor, added};
    const double whole = book->centroid_squares[first] + added, weight = 1 / sqrt(whole > 1e-30 ? whole : 1e-30);
    return (Terms){first, 0, factor, weight, factor * weight, 0};
}

INLINE Terms decode(const Codebook* book, const uint8_t* code, float* values) {
    decode_slots(book, code, values);
    return terms_of(book, code, dot_of(values, values, book->slots), values);
}
