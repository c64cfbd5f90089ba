// The codec's kernels, as Python calls them.

#include "native/c/arguments.h"

enum { GRID_CELLS = 4096, MAX_BITS = 8, MAX_HEAD_BITS = 12, RUN = 256 };

// One code. The `head` first fields are given. Each later one is the level nearest to its cell.
static void pack_code(const float* restrict cells, float factor, const int32_t* heads, Py_ssize_t head,
                      const uint8_t* restrict bits, Py_ssize_t m, const uint8_t* restrict nearest,
                      uint8_t* restrict code, const uint8_t* end) {
    uint64_t word = 0;
    int filled = 0;
    for (Py_ssize_t f = 0; f < head; filled += bits[f++]) word |= (uint64_t)(heads[f] & ((1 << bits[f]) - 1)) << filled;
    for (Py_ssize_t first = head; first < m; first += RUN) {
        const Py_ssize_t count = m - first < RUN ? m - first : RUN;
        int32_t places[RUN];
        for (Py_ssize_t f = 0; f < count; ++f) {
            float cell = cells[first + f] * factor;
            cell = cell < GRID_CELLS / 2 - 1 ? cell : GRID_CELLS / 2 - 1;  // which drops NaN
            cell = cell > -GRID_CELLS / 2 ? cell : -GRID_CELLS / 2;
            places[f] = (int32_t)(cell + (float)(bits[first + f] * GRID_CELLS + GRID_CELLS / 2));
        }
        for (Py_ssize_t f = 0; f < count; ++f) {
            word |= (uint64_t)nearest[places[f]] << filled;
            if ((filled += bits[first + f]) < 32) continue;
            for (int byte = 0; byte < 4; ++byte) *code++ = (uint8_t)(word >> 8 * byte);
            word >>= 32, filled -= 32;
        }
    }
    for (; code < end; word >>= 8) *code++ = (uint8_t)word;
}

static PyObject* pack(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { CELLS, FACTORS, HEADS, BITS, NEAREST, CODES, COUNT };
    Py_buffer v[COUNT];
    Py_ssize_t head, size, used = 0;
    if (!PyArg_ParseTuple(arguments, "y*y*y*ny*y*w*n", v + CELLS, v + FACTORS, v + HEADS, &head, v + BITS, v + NEAREST,
                          v + CODES, &size))
        return NULL;
    const uint8_t* bits = v[BITS].buf;
    const Py_ssize_t n = v[FACTORS].len / 4, m = v[BITS].len;
    int valid = head >= 0 && head <= 2 && head <= m && size > 0 && size <= 1 << 24;
    for (Py_ssize_t f = 0; f < m; used += bits[f++]) valid &= bits[f] <= (f < head ? MAX_HEAD_BITS : MAX_BITS);
    if (!(require(valid && used <= 8 * size, "a field is out of range") && holds(v + CELLS, n * m, 4) &&
          holds(v + FACTORS, n, 4) && holds(v + HEADS, n * head, 4) &&
          holds(v + NEAREST, (MAX_BITS + 1) * GRID_CELLS, 1) && holds(v + CODES, n * size, 1)))
        return released(NULL, v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    for (Py_ssize_t row = 0; row < n; ++row) {
        uint8_t* code = (uint8_t*)v[CODES].buf + row * size;
        pack_code((float*)v[CELLS].buf + row * m, ((float*)v[FACTORS].buf)[row], (int32_t*)v[HEADS].buf + row * head, head,
                  bits, m, v[NEAREST].buf, code, code + size);
    }
    PyEval_RestoreThread(thread);
    return released(none_if(1), v, COUNT);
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
    return released(result, views, SCAN_ARRAYS);
}

PyMethodDef codec_methods[] = {
    {"pack", pack, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
