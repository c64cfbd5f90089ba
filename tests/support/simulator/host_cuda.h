// Enough of CUDA to run gpupca's kernels on the host. Each thread is a coroutine that runs
// alone from one barrier to the next, so a missing barrier gives a wrong answer every time.
#include <stdlib.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

inline float sqrt(float value) { return __builtin_sqrtf(value); }
inline double sqrt(double value) { return __builtin_sqrt(value); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline void atomicAdd(int* to, int value) { *to += value; }
inline int __double2int_rn(double value) {
    if (!(value > -0x1p31 && value < 0x1p31 - 1)) return value != value ? 0 : value > 0 ? 0x7fffffff : ~0x7fffffff;
    return (int)__builtin_lrint(value);
}
inline int __float2int_rn(float value) { return __double2int_rn(value); }
inline double widen(float value) {
    const int bits = __float_as_int(value);
    if (bits & 0x7f800000) return value;
    return (bits < 0 ? -0x1p-149 : 0x1p-149) * (bits & 0x7fffff);
}

namespace host {

typedef long long Word;  // every argument is a pointer or a long long
typedef void (*Kernel)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
const int STACK = 1 << 16, MAX_THREADS = 1024;
static Kernel kernel;
static const Word* a;
typedef void* Place[5];  // for __builtin_setjmp, which unlike swapcontext makes no system call
static Place scheduler, places[MAX_THREADS];
static bool finished[MAX_THREADS];
static int started, current;

__attribute__((noinline, no_sanitize_address)) static void go_to(Place place) { __builtin_longjmp(place, 1); }
__attribute__((noinline, no_sanitize_address)) static void switch_to(Place from, Place to) {
    if (!__builtin_setjmp(from)) go_to(to);
}

static void run_thread() {
    kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15], a[16], a[17]);
    finished[current] = true;
}

static void serve() {
    for (;;) switch_to(places[current], scheduler), run_thread();
}

// Gives the current thread a stack, on which it waits to be switched to.
__attribute__((noinline, no_sanitize_address)) static void start() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK);
    context.uc_stack.ss_size = STACK;
    makecontext(&context, serve, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void select(int thread) {
    current = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
}

// False if some threads left while others waited at a barrier.
static bool run_block(int threads, bool backwards) {
    for (; started < threads; ++started) select(started), start();
    for (int t = 0; t < threads; ++t) finished[t] = false;
    for (;;) {
        int done = 0;
        for (int t = 0; t < threads; ++t) {
            select(backwards ? threads - 1 - t : t);
            switch_to(scheduler, places[current]);
            done += finished[current];
        }
        if (done) return done == threads;
    }
}

}  // namespace host

inline void __syncthreads() { host::switch_to(host::places[host::current], host::scheduler); }

extern "C" bool launch(host::Kernel kernel, const unsigned* dims, const host::Word* arguments, bool has_barrier) {
    host::kernel = kernel;
    host::a = arguments;
    gridDim = {dims[0], dims[1], dims[2]};
    blockDim = {dims[3], dims[4], dims[5]};
#ifdef __x86_64__  // as -ftz=true does
    const unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040);
#endif
    const int threads = blockDim.x * blockDim.y;
    bool backwards = false, converged = true;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x, backwards = !backwards) {
                if (has_barrier) converged &= host::run_block(threads, backwards);
                else for (int t = 0; t < threads; ++t) host::select(t), host::run_thread();
            }
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(mode);
#endif
    return converged;
}
