// values += bias, and *good = false if any is then not finite. Grid: any number of blocks of THREADS.
KERNEL finish(
    Real* __restrict__ values, long long size, long long width,
    const Real* __restrict__ bias,  // (width,), or null
    bool* good) {                   // or null
    const long long first = (long long)blockIdx.x * THREADS + threadIdx.x, stride = (long long)gridDim.x * THREADS;
    const long long step = stride % width;
    long long column = first % width;
    bool bad = false;
    for (long long at = first; at < size; at += stride) {
        Real value = values[at];
        if (bias) values[at] = value += bias[column];
        bad |= !is_finite(value);
        column += column + step < width ? step : step - width;
    }
    if (bad && good) *good = false;
}
