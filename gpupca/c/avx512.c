// AVX-512 without VNNI: Intel's Skylake servers.
#include "kernels.h"

#ifdef __x86_64__
#define KERNEL avx512_kernel
#define NAME "avx512"
#define LANES 16
#define SIMD "simd/x86.h"
#define IS_SUPPORTED HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"
#include "variant.h"
#endif
