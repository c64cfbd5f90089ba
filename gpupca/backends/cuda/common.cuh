// Reading rows of any input type. The launcher defines one INPUT_* name if there are rows, ALIGNED
// where every group of four columns can be read as one word, and OUTPUT_FLOAT64 if Real is double.
//
// Rows are `ld` elements apart and columns adjacent. Every integer argument is a long long,
// because that is what CuPy makes of a Python int.

#if defined(INPUT_FLOAT64)
typedef double Stored;
typedef double Value;
#elif defined(INPUT_FLOAT16)
#include <cuda_fp16.h>
typedef __half Stored;
typedef float Value;
#elif defined(INPUT_BFLOAT16)
typedef unsigned short Stored;
typedef float Value;
#elif defined(INPUT_INT8)
typedef signed char Stored;
typedef int Value;
#elif defined(INPUT_UINT8)
typedef unsigned char Stored;
typedef int Value;
#else  // INPUT_FLOAT32
typedef float Stored;
typedef float Value;
#endif

#define THREADS 256
// Two blocks to a multiprocessor leave each thread 128 registers, and nothing spills.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

template <typename T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
    T v[4];
};

#ifdef __CUDA_ARCH__
// CuPy compiles with -ftz=true, under which a cast would turn subnormal floats into zero.
__device__ __forceinline__ double widen(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}
#endif
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ double widen(int value) { return value; }

#ifdef OUTPUT_FLOAT64
typedef double Real;
__device__ __forceinline__ Real to_real(Value value) { return widen(value); }
#else
typedef float Real;
__device__ __forceinline__ Real to_real(Value value) { return (Real)value; }
#endif

__device__ __forceinline__ Real infinity() { return (Real)__int_as_float(0x7f800000); }
template <typename T>
__device__ __forceinline__ bool is_finite(T value) { return value - value == 0; }

__device__ __forceinline__ Value decode(Stored stored) {
#if defined(INPUT_FLOAT16)
    return __half2float(stored);
#elif defined(INPUT_BFLOAT16)
    return __int_as_float((int)((unsigned)stored << 16));
#else
    return stored;
#endif
}

__device__ __forceinline__ long long at_most(long long a, long long b) { return a < b ? a : b; }

// Columns past the edge repeat valid ones, so that loads need no branch.
__device__ __forceinline__ Quad<Value> load_quad(const Stored* row, long long column, long long d) {
    Quad<Value> values;
#ifdef ALIGNED
    const Quad<Stored> stored = *reinterpret_cast<const Quad<Stored>*>(row + at_most(column, d - 4));
#pragma unroll
    for (int v = 0; v < 4; ++v) values.v[v] = decode(stored.v[v]);
#else
#pragma unroll
    for (int v = 0; v < 4; ++v) values.v[v] = decode(row[at_most(column + v, d - 1)]);
#endif
    return values;
}
