// Every 64-bit Arm processor.
#include "kernels.h"

#ifdef __aarch64__
#define KERNEL neon_kernel
#define NAME "neon"
#define LANES 4
#define SIMD "simd/neon.h"
#define IS_SUPPORTED 1
#include "variant.h"
#endif
