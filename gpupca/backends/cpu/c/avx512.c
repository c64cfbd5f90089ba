// AVX-512 without VNNI: Intel's Skylake servers.
#include "kernels.h"

#ifdef HAS_KERNELS
#define KERNEL avx512_kernel
#define NAME "avx512"
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#include "variant.h"
#endif
