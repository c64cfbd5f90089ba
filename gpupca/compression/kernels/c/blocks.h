// Blocks of codes: building them, and summing a table of 16 bytes for each nibble over all their rows.

enum { BLOCK_ROWS = 4 * LANES, LONGEST_BYTE_SUM = 128 };  // that many bytes' entries fit 16 bits

typedef uint64_t Longs __attribute__((vector_size(4 * LANES), may_alias, aligned(1)));
typedef int32_t Signed __attribute__((vector_size(4 * LANES), may_alias));

// Widening a vector of bytes deals them out to four vectors in turn. Rows are stored to suit that.
INLINE int byte_of_row(int row) { return row % LANES * 4 + row / LANES; }
INLINE int row_of_byte(int byte) { return byte % 4 * LANES + byte / 4; }

INLINE void sum_tables(const Codebook* book, const uint8_t* block, const uint8_t* tables, Floats sums[4]) {
    Words totals[4] = {{0}};
    for (ptrdiff_t byte = (book->head_bits[0] + book->head_bits[1]) / 8; byte < book->size;) {
        Pairs both = {0}, odd = {0};
#pragma GCC unroll 2
        for (const ptrdiff_t stop = at_most(byte + LONGEST_BYTE_SUM, book->size); byte < stop; ++byte) {
            const Bytes codes = ((const Bytes*)block)[byte];
            const Pairs low = (Pairs)look_up(tables + 32 * byte, codes & 15);
            const Pairs high = (Pairs)look_up(tables + 32 * byte + 16, (Bytes)((Pairs)codes >> 4) & 15);
            both += low + high, odd += (low >> 8) + (high >> 8);
        }
        const Words even = (Words)(both - (odd << 8));
        totals[0] += even & 0xffff, totals[1] += (Words)odd & 0xffff, totals[2] += even >> 16, totals[3] += (Words)odd >> 16;
    }
    for (int v = 0; v < 4; ++v) sums[v] = __builtin_convertvector((Signed)totals[v], Floats);
}

// Eight bytes of eight rows at a time, in each 64 bits of a vector.
INLINE void turn_block(const uint8_t* const* codes, ptrdiff_t size, uint8_t* block) {
    static const uint64_t masks[] = {0, 0x00ff00ff00ff00ff, 0x0000ffff0000ffff, 0, 0x00000000ffffffff};
    for (ptrdiff_t wanted = 0; wanted < size; wanted += 8) {
        const ptrdiff_t byte = at_most(wanted, size - 8);
        Longs square[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
            Longs words = {0};
#pragma GCC unroll 8
            for (int lane = 0; lane < HALF; ++lane) words[lane] = bits_from(codes[row_of_byte(8 * lane + i)] + byte, 0);
            square[i] = words;
        }
#pragma GCC unroll 3
        for (int step = 1; step < 8; step *= 2)
#pragma GCC unroll 8
            for (int i = 0; i < 8; ++i) {
                if (i & step) continue;
                const Longs swapped = ((square[i] >> 8 * step) ^ square[i + step]) & masks[step];
                square[i] ^= swapped << 8 * step, square[i + step] ^= swapped;
            }
        memcpy(block + byte * BLOCK_ROWS, square, sizeof square);
    }
}

INLINE float split_error(const Codebook* book, const uint8_t* code) {
    float squares = 0;
    for (const Split* split = book->splits; split < book->splits + book->split_count; ++split) {
        const float error = book->errors[split->errors + field_at(code, split->start, split->bits)];
        squares += error * error;
    }
    return sqrtf(squares);
}

// Fills some of a segment's blocks. A rough one takes less time to make, and lets more rows through
// to be scored exactly. It cannot have clusters.
FUNCTION void prepare(const Codebook* book, const uint8_t* codes, const Segment* segment, ptrdiff_t first,
                      ptrdiff_t stop, int is_rough, char* scratch) {
    const ptrdiff_t size = book->size;
    float* values = carve(&scratch, 4 * book->slots);
    uint8_t* code = memset(carve(&scratch, size + 8), 0, (size_t)size + 8);
    for (ptrdiff_t number = first; number < stop; ++number) {
        const uint8_t* own[BLOCK_ROWS];
        for (int row = 0; row < BLOCK_ROWS; ++row) {
            const ptrdiff_t at = at_most(number * BLOCK_ROWS + row, segment->n - 1);
            own[row] = codes + size * (segment->rows ? segment->rows[at] : at);
        }
        uint8_t* block = segment->blocks + number * size * BLOCK_ROWS;
        turn_block(own, size, block);
        Floats squares[4];
        if (is_rough) sum_tables(book, block, book->square_tables, squares);
        float worst = is_rough ? INFINITY : 0;
        for (int row = 0; row < BLOCK_ROWS; ++row) {
            Terms terms;
            if (is_rough) {
                memcpy(code, own[row], 8);  // its head
                terms = terms_of(book, code, book->square_units[0] * ((float*)squares)[row] + book->square_units[1], values);
            } else {
                terms = decode(book, memcpy(code, own[row], (size_t)size), values);
                const float error = split_error(book, code);
                worst = error > worst ? error : worst;
            }
            const ptrdiff_t at = number * BLOCK_ROWS + row;
            segment->weights[at] = (float)terms.weight, segment->scales[at] = (float)terms.scale;
            if (segment->biases) segment->biases[at] = (float)terms.bias;
        }
        segment->errors[number] = worst;
    }
}
