// Any processor.
#include "kernels.h"

#define KERNEL plain_kernel
#define NAME "plain"
#define LANES 4
#define SIMD "simd/plain.h"
#define IS_SUPPORTED 1
#include "variant.h"
