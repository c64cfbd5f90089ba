// Rows of a CSR matrix, added into zeros. A thread takes a whole row, so that entries given twice
// are added in order. The launcher defines INDEX. Grid: (groups of THREADS rows).
KERNEL densify(
    const INDEX* __restrict__ starts, const INDEX* __restrict__ columns, const Stored* __restrict__ values,
    long long n, long long first_column, long long width, Stored* __restrict__ out) {
    const long long row = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (row >= n) return;
    for (long long at = starts[row]; at < starts[row + 1]; ++at) {
        const long long column = columns[at] - first_column;
        if (column < 0 || column >= width) continue;
        Stored& cell = out[row * width + column];
#ifdef INPUT_UINT8  // of booleans
        cell |= values[at];
#else
        cell = cell == 0 ? values[at] : cell + values[at];  // adding would flush a subnormal
#endif
    }
}
