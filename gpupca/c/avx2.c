// Intel from Haswell, and AMD from Zen. F16C came before AVX2.
#include "kernels.h"

#ifdef __x86_64__
#define KERNEL avx2_kernel
#define NAME "avx2"
#define LANES 8
#define SIMD "simd/x86.h"
#define IS_SUPPORTED HAS("avx2") && HAS("fma")
#define TARGET "avx2,fma,f16c"
#include "variant.h"
#endif
