// The Python module: it finds the kernels that this processor can run, checks every size that
// they rely on, and calls them with the interpreter lock released. extension.pyi has the signatures.

#include "arguments.h"
#include "kernels.h"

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

enum { FIELDS, LEVELS, SPREADS, ALONG, ACROSS, QUERIES, CODES, ALLOWED, COSTS, ROWS, SCAN_ARRAYS };

static int check_layout(const Py_buffer* views, Py_ssize_t head, Py_ssize_t size) {
    const Py_ssize_t m = views[FIELDS].len / 16;
    if (!(holds(views + FIELDS, 4 * m, 4) && holds(views + LEVELS, 512, 4) && holds(views + SPREADS, m, 4) &&
          require(m > 0 && head >= 0 && head <= 2 && head <= m && size >= 4 && size <= 1 << 24,
                  "a count is out of range")))
        return 0;
    const Field* fields = views[FIELDS].buf;
    for (Py_ssize_t f = 0; f < m; ++f) {
        const Field field = fields[f];
        if (!require(field.bits >= 1 && field.bits <= (f < head ? 12 : 8) && field.shift >= 0 &&
                         field.shift <= 32 - field.bits && field.byte >= 0 && field.byte <= size - 4 &&
                         field.run >= 1 && field.run <= m - f,
                     "a field is out of range"))
            return 0;
    }
    return holds(views + ALONG, head ? 1 << fields[0].bits : 0, 4) &&
           (!views[ACROSS].len || holds(views + ACROSS, head ? 1 << fields[head - 1].bits : 0, 4));
}

static PyObject* scan(PyObject* Py_UNUSED(module), PyObject* arguments) {
    const Kernel* kernel;
    Py_buffer views[SCAN_ARRAYS];
    Py_ssize_t head, size, first_row, k;
    int is_l2;
    if (!PyArg_ParseTuple(arguments, "O&y*ny*y*y*y*y*py*nny*nw*w*", to_kernel, &kernel, views + FIELDS, &head,
                          views + LEVELS, views + SPREADS, views + ALONG, views + ACROSS, views + QUERIES,
                          &is_l2, views + CODES, &size, &first_row, views + ALLOWED, &k, views + COSTS,
                          views + ROWS))
        return NULL;
    PyObject* result = NULL;
    if (check_layout(views, head, size) && require(k > 0 && k <= INT32_MAX, "k is out of range")) {
        const Py_ssize_t m = views[FIELDS].len / 16, count = views[QUERIES].len / 4 / m;
        const Py_ssize_t n = views[CODES].len / size;
        if (holds(views + QUERIES, count * m, 4) && holds(views + CODES, n * size, 1) &&
            (!views[ALLOWED].len || holds(views + ALLOWED, n, 1)) && holds(views + COSTS, count * k, 4) &&
            holds(views + ROWS, count * k, 8)) {
            const Layout layout = {views[FIELDS].buf, m, head, views[LEVELS].buf, views[SPREADS].buf,
                                   views[ALONG].buf, views[ACROSS].len ? views[ACROSS].buf : NULL};
            const Search search = {layout, views[QUERIES].buf, count, k, first_row, is_l2,
                                   views[ALLOWED].len ? views[ALLOWED].buf : NULL, views[COSTS].buf,
                                   views[ROWS].buf};
            char* scratch = PyMem_Malloc((size_t)(m + 1) * SCAN_SCRATCH_A_FIELD);
            if (scratch) {
                PyThreadState* thread = PyEval_SaveThread();
                kernel->scan(&search, (Rows){views[CODES].buf, size, n, size, UINT8}, scratch);
                PyEval_RestoreThread(thread);
                PyMem_Free(scratch);
            }
            result = scratch ? Py_NewRef(Py_None) : PyErr_NoMemory();
        }
    }
    for (int at = 0; at < SCAN_ARRAYS; ++at) PyBuffer_Release(views + at);
    return result;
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
    {"scan", scan, METH_VARARGS, NULL},
    {"sparse_scatter", sparse_scatter, METH_VARARGS, NULL},
    {"sparse_product", sparse_product, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "extension", .m_methods = methods};

PyMODINIT_FUNC PyInit_extension(void) {
    find_kernels();
    return PyModuleDef_Init(&definition);
}
