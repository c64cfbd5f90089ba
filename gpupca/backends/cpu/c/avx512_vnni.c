// Intel's servers from Cascade Lake, and AMD from Zen 4.
#include "kernels.h"

#ifdef HAS_KERNELS
#define KERNEL avx512_vnni_kernel
#define NAME "avx512-vnni"
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#define HAS_VNNI
#include "variant.h"
#endif
