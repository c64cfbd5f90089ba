// The kernels that have a variant for each instruction set. Each is written once, beside the feature
// that it serves, in the operations of vectors.h.

#include "backends/cpu/c/types.h"
#include "compression/kernels/c/types.h"

typedef struct {
    const char* name;
    int (*is_supported)(void);
    SumKernels sums;
    CodeKernels codes;
} Variant;

extern const Variant avx2_kernel, avx512_kernel, avx512_vnni_kernel, neon_kernel, plain_kernel;

// The fastest first.
#ifdef __x86_64__
#define KERNELS {&avx512_vnni_kernel, &avx512_kernel, &avx2_kernel, &plain_kernel}
#define HAS __builtin_cpu_supports  // which also asks whether the system saves the registers
#elif defined(__aarch64__)
#define KERNELS {&neon_kernel, &plain_kernel}
#else
#define KERNELS {&plain_kernel}
#endif
