// Intel's servers from Cascade Lake, and AMD from Zen 4.
#include "kernels.h"

#ifdef __x86_64__
#define KERNEL avx512_vnni_kernel
#define NAME "avx512-vnni"
#define LANES 16
#define SIMD "simd/x86.h"
#define IS_SUPPORTED avx512_kernel.is_supported() && HAS("avx512vnni")
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"
#define HAS_VNNI
#include "variant.h"
#endif
