// The CPU backend's kernels, as Python calls them.

#include "native/c/arguments.h"
#include "types.h"

#include <string.h>

// Another library may have told this thread to flush subnormals, as torch.set_flush_denormal does.
static unsigned set_float_mode(unsigned mode) {
#ifdef __x86_64__
    const unsigned before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return before;
#else
    return mode;
#endif
}
enum { STANDARD_FLOAT_MODE = 0x1f80 };

static int can_sum(const SumKernels* kernel, Py_ssize_t d) {
    return require(kernel->add_rows != NULL, "this kernel has no covariance") &&
           require(d >= MIN_COLUMNS && d <= 1 << 24, "the width is out of range");
}

static int get_rows(PyObject* array, int format, Py_buffer* view, Rows* rows) {
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES) ||
        !require(format >= FLOAT32 && format <= FLOAT64, "the format is unknown") ||
        !require(view->ndim == 2 && view->itemsize == value_size((Format)format) && view->strides[1] == view->itemsize,
                 "the rows must be 2-D, with adjacent columns of the format's size"))
        return 0;
    *rows = (Rows){view->buf, view->strides[0], view->shape[0], view->shape[1], (Format)format};
    return 1;
}

static PyObject* sizes(PyObject* Py_UNUSED(module), PyObject* arguments) {
    const SumKernels* kernel;
    Py_ssize_t d;
    if (!PyArg_ParseTuple(arguments, "O&n", to_sum_kernels, &kernel, &d) || !can_sum(kernel, d)) return NULL;
    return Py_BuildValue("nn", kernel->triangle_size(d), kernel->scratch_size(d));
}

static PyObject* add_rows(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { ROWS, COLUMNS, START, TRIANGLE, FLOOR, SCRATCH, COUNT };
    const SumKernels* kernel;
    PyObject* array;
    Py_buffer v[COUNT] = {{0}};
    Py_ssize_t count, part, parts;
    unsigned long long first_row;
    int format;
    Rows rows;
    if (!PyArg_ParseTuple(arguments, "O&Oinw*y*w*y*Knnw*", to_sum_kernels, &kernel, &array, &format, &count, v + COLUMNS,
                          v + START, v + TRIANGLE, v + FLOOR, &first_row, &part, &parts, v + SCRATCH))
        return NULL;
    if (!(get_rows(array, format, v + ROWS, &rows) && can_sum(kernel, rows.d) &&
          require(format != FLOAT64, "the format is too wide") &&
          holds_doubles(v + COLUMNS, 3 * rows.d) && (!v[FLOOR].len || holds_doubles(v + FLOOR, rows.d)) &&
          (!v[TRIANGLE].len || holds_doubles(v + TRIANGLE, kernel->triangle_size(rows.d))) &&
          (!v[START].len || holds_doubles(v + START, v[TRIANGLE].len / 8)) &&
          require(v[SCRATCH].len >= kernel->scratch_size(rows.d), "the scratch is too small") &&
          require(count >= 0 && part >= 0 && part < parts, "a count is out of range")))
        return released(NULL, v, COUNT);
    const Job job = {v[FLOOR].len ? v[FLOOR].buf : NULL, first_row, part, parts};
    double* state = v[COLUMNS].buf;
    Running running = {count, state, state + rows.d, state + 2 * rows.d, v[TRIANGLE].len ? v[TRIANGLE].buf : NULL,
                       v[START].len ? v[START].buf : NULL};
    PyThreadState* thread = PyEval_SaveThread();
    const unsigned mode = set_float_mode(STANDARD_FLOAT_MODE);
    const Py_ssize_t rounded = kernel->add_rows(rows, job, &running, v[SCRATCH].buf);
    set_float_mode(mode);
    PyEval_RestoreThread(thread);
    return released(PyLong_FromSsize_t(rounded), v, COUNT);
}

static PyObject* unfold(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { TRIANGLE, GAPS, SCATTER, COUNT };
    const SumKernels* kernel;
    Py_buffer v[COUNT];
    Py_ssize_t d;
    if (!PyArg_ParseTuple(arguments, "O&ny*y*w*", to_sum_kernels, &kernel, &d, v + TRIANGLE, v + GAPS, v + SCATTER))
        return NULL;
    const int valid = can_sum(kernel, d) && holds_doubles(v + TRIANGLE, kernel->triangle_size(d)) &&
                      holds_doubles(v + GAPS, v[GAPS].len / 8 / d * d) && holds_doubles(v + SCATTER, d * d);
    if (valid) {
        PyThreadState* thread = PyEval_SaveThread();
        kernel->unfold(v[TRIANGLE].buf, v[GAPS].buf, v[GAPS].len / 8 / d, d, v[SCATTER].buf);
        PyEval_RestoreThread(thread);
    }
    return released(none_if(valid), v, COUNT);
}

// Floats order as their bits do. So adding `slack` carries into the sign bit of any that is too
// large, and of NaN. `signs` and `slack` are repeated for each value in a word.
static uint64_t copy_words(const char* restrict from, char* restrict to, Py_ssize_t size, uint64_t signs, uint64_t slack) {
    enum { LINE = 64, AHEAD = 2048 };
    uint64_t carried = 0, word;
    Py_ssize_t at = 0;
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch((const char*)((uintptr_t)from + (uintptr_t)at + AHEAD));
        for (int in = 0; in < LINE; in += 8) {
            memcpy(&word, from + at + in, 8);
            memcpy(to + at + in, &word, 8);
            carried |= (word & ~signs) + slack;
        }
    }
    uint64_t rest[LINE / 8] = {0};
    memcpy(rest, from + at, (size_t)(size - at));
    memcpy(to + at, rest, (size_t)(size - at));
    for (int in = 0; in < LINE / 8; ++in) carried |= (rest[in] & ~signs) + slack;
    return carried & signs;
}

static PyObject* copy_below(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { FROM, TO, COUNT };
    Py_buffer v[COUNT];
    unsigned long long signs, limits;
    if (!PyArg_ParseTuple(arguments, "y*w*KK", v + FROM, v + TO, &signs, &limits)) return NULL;
    if (!holds(v + TO, v[FROM].len, 1)) return released(NULL, v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    const uint64_t beyond = copy_words(v[FROM].buf, v[TO].buf, v[FROM].len, signs, signs - limits);
    PyEval_RestoreThread(thread);
    return released(PyBool_FromLong(!beyond), v, COUNT);
}

// From three views: int32 starts, int32 indices and float64 values. Kernels check the indices.
static int get_sparse(const Py_buffer* views, Sparse* matrix) {
    const Py_ssize_t lines = views[0].len / 4 - 1, entries = views[1].len / 4;
    if (!(require(lines >= 0, "there are no starts") && holds(views, lines + 1, 4) && holds(views + 1, entries, 4) &&
          holds_doubles(views + 2, entries)))
        return 0;
    *matrix = (Sparse){views[0].buf, views[1].buf, views[2].buf, lines, entries};
    int in_order = matrix->starts[0] >= 0 && matrix->starts[lines] <= entries;
    for (Py_ssize_t line = 0; line < lines; ++line) in_order &= matrix->starts[line] <= matrix->starts[line + 1];
    return require(in_order, "a sparse matrix's starts are out of order");
}

static PyObject* none_if_in_range(int in_range) {
    return none_if(require(in_range, "a sparse matrix's index is out of range"));
}

enum { LONGEST_SUM = 1024 };  // a longer float64 sum of repeated values could drift past 1e-12

// Row j of the lower triangle is Σ x[r][j] · x[r][:j + 1], over the entries of column j. It is
// built in `line`, which stays in cache. Rows' indices are sorted.
static int add_scatter(Sparse rows, Sparse columns, Py_ssize_t first, Py_ssize_t step, double* restrict line,
                       double* restrict scatter) {
    const Py_ssize_t d = columns.lines;
    for (Py_ssize_t j = first; j < d; j += step)
        for (Py_ssize_t at = columns.starts[j], end = columns.starts[j + 1]; at < end;) {
            memset(line, 0, (size_t)(j + 1) * sizeof *line);
            for (int terms = 0; terms < LONGEST_SUM && at < end; ++terms, ++at) {
                const int32_t row = columns.indices[at];
                if (row < 0 || row >= rows.lines) return 0;
                const Py_ssize_t stop = rows.starts[row + 1];
                for (Py_ssize_t e = rows.starts[row]; e < stop && (uint32_t)rows.indices[e] <= j; ++e)
                    line[rows.indices[e]] += columns.values[at] * rows.values[e];
            }
            for (Py_ssize_t i = 0; i <= j; ++i) scatter[j * d + i] += line[i];
        }
    return 1;
}

static PyObject* sparse_scatter(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { ROWS = 0, COLUMNS = 3, LINE = 6, SCATTER, COUNT };
    Py_buffer v[COUNT];
    Py_ssize_t first, step;
    Sparse rows, columns;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*y*y*nnw*w*", v, v + 1, v + 2, v + 3, v + 4, v + 5, &first, &step,
                          v + LINE, v + SCATTER))
        return NULL;
    if (!(get_sparse(v + ROWS, &rows) && get_sparse(v + COLUMNS, &columns) && holds_doubles(v + LINE, columns.lines) &&
          holds_doubles(v + SCATTER, columns.lines * columns.lines) &&
          require(first >= 0 && step > 0 && step <= INT32_MAX, "a count is out of range")))
        return released(NULL, v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    const int in_range = add_scatter(rows, columns, first, step, v[LINE].buf, v[SCATTER].buf);
    PyEval_RestoreThread(thread);
    return released(none_if_in_range(in_range), v, COUNT);
}

// From five views: the weights of `n` rows, the vectors, their centre, out and total.
static int get_product(const Py_buffer* views, Py_ssize_t n, Product* product) {
    const Py_ssize_t d = views[1].len / 8 / WIDTH;
    *product = (Product){d, views[0].buf, views[1].buf, views[3].buf, views[2].buf, views[4].buf};
    return holds_doubles(views, n) && holds_doubles(views + 1, d * WIDTH) && holds_doubles(views + 2, WIDTH) &&
           holds_doubles(views + 3, d * WIDTH) && holds_doubles(views + 4, WIDTH);
}

static PyObject* sparse_product(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { ROWS = 0, PRODUCT = 3, COUNT = 8 };
    const SumKernels* kernel;
    Py_buffer v[COUNT];
    Sparse rows;
    Product product;
    if (!PyArg_ParseTuple(arguments, "O&y*y*y*y*y*y*w*w*", to_sum_kernels, &kernel, v, v + 1, v + 2, v + 3, v + 4, v + 5, v + 6, v + 7))
        return NULL;
    if (!(get_sparse(v + ROWS, &rows) && get_product(v + PRODUCT, rows.lines, &product))) return released(NULL, v, COUNT);
    SparseScratch* scratch = PyMem_Malloc(sizeof *scratch);
    if (!scratch) return released(PyErr_NoMemory(), v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    const int in_range = kernel->add_sparse_product(&rows, &product, scratch);
    PyEval_RestoreThread(thread);
    PyMem_Free(scratch);
    return released(none_if_in_range(in_range), v, COUNT);
}

static PyObject* dense_product(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { ROWS = 0, SHIFT, PRODUCT, COUNT = 7 };
    const SumKernels* kernel;
    Py_buffer v[COUNT];
    Py_ssize_t size;
    Product product;
    if (!PyArg_ParseTuple(arguments, "O&y*ny*y*y*y*w*w*", to_sum_kernels, &kernel, v + ROWS, &size, v + SHIFT, v + 2, v + 3, v + 4,
                          v + 5, v + 6))
        return NULL;
    const Py_ssize_t n = v[PRODUCT].len / 8;
    if (!(require(size == 4 || size == 8, "the format is unknown") && get_product(v + PRODUCT, n, &product) &&
          holds(v + ROWS, n * product.d, size) && holds_doubles(v + SHIFT, product.d)))
        return released(NULL, v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    const unsigned mode = set_float_mode(STANDARD_FLOAT_MODE);
    const Rows rows = {v[ROWS].buf, product.d * size, n, product.d, size == 4 ? FLOAT32 : FLOAT64};
    kernel->add_dense_product(rows, v[SHIFT].buf, &product);
    set_float_mode(mode);
    PyEval_RestoreThread(thread);
    return released(none_if(1), v, COUNT);
}

static PyObject* narrow_product(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { ROWS, SHIFT, VECTORS, OUT, COUNT };
    const SumKernels* kernel;
    Py_buffer v[COUNT];
    if (!PyArg_ParseTuple(arguments, "O&y*y*y*w*", to_sum_kernels, &kernel, v + ROWS, v + SHIFT, v + VECTORS, v + OUT)) return NULL;
    const Py_ssize_t d = v[SHIFT].len / 4, n = d ? v[ROWS].len / 4 / d : 0;
    if (!(holds(v + ROWS, n * d, 4) && holds(v + SHIFT, d, 4) && holds(v + VECTORS, WIDTH * d, 4) && holds(v + OUT, WIDTH * d, 4)))
        return released(NULL, v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    const unsigned mode = set_float_mode(STANDARD_FLOAT_MODE);
    kernel->add_narrow_product(v[ROWS].buf, n, d, v[SHIFT].buf, v[VECTORS].buf, v[OUT].buf);
    set_float_mode(mode);
    PyEval_RestoreThread(thread);
    return released(none_if(1), v, COUNT);
}

PyMethodDef backend_methods[] = {
    {"sizes", sizes, METH_VARARGS, NULL},
    {"add_rows", add_rows, METH_VARARGS, NULL},
    {"unfold", unfold, METH_VARARGS, NULL},
    {"copy_below", copy_below, METH_VARARGS, NULL},
    {"sparse_scatter", sparse_scatter, METH_VARARGS, NULL},
    {"sparse_product", sparse_product, METH_VARARGS, NULL},
    {"dense_product", dense_product, METH_VARARGS, NULL},
    {"narrow_product", narrow_product, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
