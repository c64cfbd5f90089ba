// out = √w · ((x − anchor) − offset), converted to Real. Rows from n to padded_n become zero.
// Grid: groups of rows × groups of 4·blockDim.x columns, all along x, since y stops at 65,535.

KERNEL centre(
    const Stored* __restrict__ x, long long ld, long long n, long long d, long long padded_n,
    const Real* __restrict__ anchor, const Real* __restrict__ offset,  // or both null
    const Real* __restrict__ root_weights,  // or null
    Real* __restrict__ out) {
    const unsigned across = (unsigned)((d + 4 * blockDim.x - 1) / (4 * blockDim.x));
    const long long column = 4 * ((long long)(blockIdx.x % across) * blockDim.x + threadIdx.x);
    if (column >= d) return;
    Real high[4], low[4];
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        high[v] = anchor ? anchor[at_most(column + v, d - 1)] : 0;
        low[v] = anchor ? offset[at_most(column + v, d - 1)] : 0;
    }
    const long long stride = (long long)(gridDim.x / across) * blockDim.y;
#pragma unroll 4
    for (long long row = (long long)(blockIdx.x / across) * blockDim.y + threadIdx.y; row < padded_n; row += stride) {
        const long long source = at_most(row, n - 1);
        const Quad<Value> values = load_quad(x + source * ld, column, d);
        const Real factor = root_weights ? root_weights[source] : (Real)1;
        Quad<Real> centred;
#pragma unroll
        for (int v = 0; v < 4; ++v)
            centred.v[v] = row < n ? ((to_real(values.v[v]) - high[v]) - low[v]) * factor : (Real)0;
#ifdef ALIGNED
        *reinterpret_cast<Quad<Real>*>(out + row * d + column) = centred;
#else
#pragma unroll
        for (int v = 0; v < 4; ++v)
            if (column + v < d) out[row * d + column + v] = centred.v[v];
#endif
    }
}
