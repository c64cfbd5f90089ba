// The Python module: it finds the kernels that this processor can run, checks every size that
// they rely on, and calls them with the interpreter lock released. extension.pyi has the signatures.

#include "arguments.h"
#include "covariance.h"

#ifdef HAS_KERNELS
#include <xmmintrin.h>
#endif

static const Kernel* kernels[3];  // the fastest first
static Py_ssize_t kernel_count;

static void find_kernels(void) {
    kernel_count = 0;
#ifdef HAS_KERNELS
    // These also ask whether the operating system saves the registers. F16C came before AVX2.
    __builtin_cpu_init();
    const int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const int avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) kernels[kernel_count++] = &avx512_vnni_kernel;
    if (avx512) kernels[kernel_count++] = &avx512_kernel;
    if (avx2) kernels[kernel_count++] = &avx2_kernel;
#endif
}

// Another library may have told this thread to flush subnormals, as torch.set_flush_denormal does.
static unsigned set_float_mode(unsigned mode) {
#ifdef HAS_KERNELS
    const unsigned before = _mm_getcsr();
    _mm_setcsr(mode);
    return before;
#else
    return mode;
#endif
}
enum { STANDARD_FLOAT_MODE = 0x1f80 };

static int to_kernel(PyObject* name, void* kernel) {
    for (Py_ssize_t k = 0; k < kernel_count && PyUnicode_Check(name); ++k)
        if (!PyUnicode_CompareWithASCIIString(name, kernels[k]->name)) {
            *(const Kernel**)kernel = kernels[k];
            return 1;
        }
    return require(0, "this processor has no such kernel");
}

static int check_width(Py_ssize_t d) {
    return require(d >= MIN_COLUMNS && d <= 1 << 24, "the width is out of range");
}

static int check_rows(const Py_buffer* view, int format) {
    return require(format >= FLOAT32 && format <= INT8, "the format is unknown") &&
           require(view->ndim == 2 && view->itemsize == value_size((Format)format) &&
                       view->strides[1] == view->itemsize,
                   "the rows must be 2-D, with adjacent columns of the format's size") &&
           check_width(view->shape[1]);
}

static PyObject* sizes(PyObject* Py_UNUSED(module), PyObject* arguments) {
    const Kernel* kernel;
    Py_ssize_t d;
    if (!PyArg_ParseTuple(arguments, "O&n", to_kernel, &kernel, &d) || !check_width(d)) return NULL;
    return Py_BuildValue("nn", kernel->triangle_size(d), kernel->scratch_size(d));
}

static PyObject* add_rows(PyObject* Py_UNUSED(module), PyObject* arguments) {
    const Kernel* kernel;
    PyObject *array, *result = NULL;
    Py_buffer view = {0}, columns, triangle, least, scratch;
    Py_ssize_t count, part, parts;
    unsigned long long first_row;
    int format;
    if (!PyArg_ParseTuple(arguments, "O&Oinw*w*y*Knnw*", to_kernel, &kernel, &array, &format, &count,
                          &columns, &triangle, &least, &first_row, &part, &parts, &scratch))
        return NULL;
    if (!PyObject_GetBuffer(array, &view, PyBUF_STRIDES) && check_rows(&view, format)) {
        const Py_ssize_t d = view.shape[1];
        if (holds_doubles(&columns, 3 * d) && (!least.len || holds_doubles(&least, d)) &&
            (!triangle.len || holds_doubles(&triangle, kernel->triangle_size(d))) &&
            require(scratch.len >= kernel->scratch_size(d), "the scratch is too small") &&
            require(count >= 0 && part >= 0 && part < parts, "a count is out of range")) {
            const Rows rows = {view.buf, view.strides[0], view.shape[0], d, (Format)format};
            const Job job = {least.len ? least.buf : NULL, first_row, part, parts};
            double* state = columns.buf;
            Running running = {count, state, state + d, state + 2 * d,
                               triangle.len ? triangle.buf : NULL};
            PyThreadState* thread = PyEval_SaveThread();
            const unsigned mode = set_float_mode(STANDARD_FLOAT_MODE);
            const Py_ssize_t rounded = kernel->add_rows(rows, job, &running, scratch.buf);
            set_float_mode(mode);
            PyEval_RestoreThread(thread);
            result = PyLong_FromSsize_t(rounded);
        }
    }
    PyBuffer_Release(&view);
    PyBuffer_Release(&columns);
    PyBuffer_Release(&triangle);
    PyBuffer_Release(&least);
    PyBuffer_Release(&scratch);
    return result;
}

static PyObject* unfold(PyObject* Py_UNUSED(module), PyObject* arguments) {
    const Kernel* kernel;
    Py_buffer triangle, gaps, scatter;
    Py_ssize_t d;
    if (!PyArg_ParseTuple(arguments, "O&ny*y*w*", to_kernel, &kernel, &d, &triangle, &gaps, &scatter))
        return NULL;
    const int valid = check_width(d) && holds_doubles(&triangle, kernel->triangle_size(d)) &&
                      holds_doubles(&gaps, gaps.len / 8 / d * d) && holds_doubles(&scatter, d * d);
    if (valid) {
        PyThreadState* thread = PyEval_SaveThread();
        kernel->unfold(triangle.buf, gaps.buf, gaps.len / 8 / d, d, scatter.buf);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&triangle);
    PyBuffer_Release(&gaps);
    PyBuffer_Release(&scatter);
    return valid ? Py_NewRef(Py_None) : NULL;
}

static PyObject* list_kernels(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
    PyObject* names = PyList_New(kernel_count);
    for (Py_ssize_t k = 0; names && k < kernel_count; ++k) {
        PyObject* name = PyUnicode_FromString(kernels[k]->name);
        if (!name || PyList_SetItem(names, k, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"kernels", list_kernels, METH_NOARGS, NULL},
    {"sizes", sizes, METH_VARARGS, NULL},
    {"add_rows", add_rows, METH_VARARGS, NULL},
    {"unfold", unfold, METH_VARARGS, NULL},
    {"sparse_scatter", sparse_scatter, METH_VARARGS, NULL},
    {"sparse_product", sparse_product, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "extension", .m_methods = methods};

PyMODINIT_FUNC PyInit_extension(void) {
    find_kernels();
    return PyModuleDef_Init(&definition);
}
