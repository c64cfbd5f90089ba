// Intel from Haswell, and AMD from Zen.
#include "kernels.h"

#ifdef HAS_KERNELS
#define KERNEL avx2_kernel
#define NAME "avx2"
#define TARGET "avx2,fma,f16c"
#define LANES 8
#define INTRINSIC(name) _mm256_##name
#include "variant.h"
#endif
