// The codec's kernels, as Python calls them.

#include "native/c/arguments.h"
#include "types.h"

enum { GRID_CELLS = 4096, MAX_BITS = 8, MAX_HEAD_BITS = 14, RUN = 256 };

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

// The arrays of a tuple, in the order of these two.
enum { COUNTS, RUNS, LEVELS, SPREADS, AXES, CENTRE, LEADS, LENGTHS, PIECES, SPLITS, ERRORS, WORST_ERRORS, SQUARE_TABLES,
       SQUARE_UNITS, CENTROIDS, CENTROID_TERMS, CENTROID_SLOTS, ROUGH_CENTROIDS, RANK_TERMS, BOOK_ARRAYS };
enum { PLACE, BLOCKS, TERMS, BLOCK_ERRORS, STARTS, ROWS, SEGMENT_ARRAYS };

static int get_views(PyObject* tuple, Py_buffer* views, int count, int flags) {
    if (!require(PyTuple_Check(tuple) && PyTuple_Size(tuple) == count, "there are too few or too many arrays")) return 0;
    for (int at = 0; at < count; ++at)
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, at), views + at, flags)) return 0;
    return 1;
}

static int has_fields(const Codebook* book, int32_t start, int32_t bits, int32_t count) {
    return start >= 0 && bits >= 1 && bits <= MAX_BITS && count >= 1 && start + (int64_t)bits * count <= 8 * book->size;
}

static int get_codebook(const CodeKernels* kernel, PyObject* tuple, Py_buffer* v, Codebook* book) {
    if (!(get_views(tuple, v, BOOK_ARRAYS, PyBUF_SIMPLE) && holds(v + COUNTS, 5, 4))) return 0;
    const int32_t* counts = v[COUNTS].buf;
    const Py_ssize_t clusters = v[CENTROID_TERMS].len / 16, d = v[CENTRE].len / 8, slots = v[SPREADS].len / 4;
    const double* terms = v[CENTROID_TERMS].buf;
    *book = (Codebook){counts[0], d, slots, clusters, v[RUNS].len / (Py_ssize_t)sizeof(Run),
                       v[PIECES].len / (Py_ssize_t)sizeof(Piece), v[SPLITS].len / (Py_ssize_t)sizeof(Split),
                       (Metric)counts[1], {counts[2], counts[3]}, counts[4], v[RUNS].buf, v[LEVELS].buf, v[SPREADS].buf, v[AXES].buf,
                       v[CENTRE].buf, v[LEADS].len ? v[LEADS].buf : NULL, v[LENGTHS].len ? v[LENGTHS].buf : NULL,
                       v[PIECES].buf, v[SPLITS].buf, v[ERRORS].buf, v[WORST_ERRORS].buf, v[SQUARE_TABLES].buf,
                       v[SQUARE_UNITS].buf, v[CENTROIDS].buf, terms, terms + clusters, v[CENTROID_SLOTS].buf,
                       v[ROUGH_CENTROIDS].buf, v[RANK_TERMS].buf};
    const int* head = book->head_bits;
    if (!(require(book->size >= 8 && book->size <= 1 << 24 && d <= 1 << 24 && slots <= 1 << 28 &&
                      (unsigned)head[0] <= MAX_HEAD_BITS && (unsigned)head[1] <= MAX_HEAD_BITS &&
                      (!clusters || clusters == 1 << head[0]), "a count is out of range") &&
          holds(v + RUNS, 3 * book->run_count, 4) && holds(v + LEVELS, 2 << MAX_BITS, 4) && holds(v + SPREADS, slots, 4) &&
          holds(v + AXES, (slots + 1) * d, clusters ? 4 : 8) && holds_doubles(v + CENTRE, d) &&
          (!book->leads || holds_doubles(v + LEADS, 1 << head[0])) &&
          (!book->lengths || holds_doubles(v + LENGTHS, 1 << head[head[1] > 0])) &&
          holds(v + PIECES, 18 * book->piece_count, 4) && holds(v + SPLITS, 3 * book->split_count, 4) &&
          holds(v + ERRORS, v[ERRORS].len / 4, 4) && holds(v + WORST_ERRORS, slots, 4) &&
          holds(v + SQUARE_TABLES, 32 * book->size, 1) && holds_doubles(v + SQUARE_UNITS, 2) &&
          holds(v + CENTROIDS, clusters * round_up(d, CENTROID_PADDING), 2) && holds_doubles(v + CENTROID_TERMS, 2 * clusters) &&
          holds(v + CENTROID_SLOTS, clusters * slots, 4) && holds(v + RANK_TERMS, 4 * round_up(clusters, PROBE_GROUP), 4) &&
          holds(v + ROUGH_CENTROIDS, round_up(clusters, PROBE_GROUP) * round_up(d, CENTROID_PADDING), 1)))
        return 0;
    int valid = 1;
    Py_ssize_t filled = 0;
    for (const Run* run = book->runs; run < book->runs + book->run_count; ++run) {
        if (!(valid = has_fields(book, run->start, run->bits, run->count))) break;
        const int each = fields_a_vector(run->bits, kernel->lanes);
        filled += round_up(run->count, each) / each * kernel->lanes;
    }
    for (const Piece* piece = book->pieces; piece < book->pieces + book->piece_count; ++piece)
        valid &= piece->slot >= 0 && piece->slot < slots && piece->nibble >= 0 && piece->nibble < 2 * book->size;
    for (const Split* split = book->splits; split < book->splits + book->split_count; ++split)
        valid &= has_fields(book, split->start, split->bits, 1) && split->errors >= 0 &&
                 split->errors <= v[ERRORS].len / 4 - (1 << split->bits);
    return require(valid && filled == slots, "a field is out of range");
}

static int get_segment(const CodeKernels* kernel, const Codebook* book, PyObject* tuple, Py_buffer* v, Segment* segment) {
    if (!(get_views(tuple, v, SEGMENT_ARRAYS, PyBUF_WRITABLE) && holds(v + PLACE, 2, 8))) return 0;
    const int64_t* place = v[PLACE].buf;
    const Py_ssize_t groups = book->clusters ? book->clusters : 1, block_rows = 4 * kernel->lanes;
    if (!require(place[0] >= 0 && place[0] <= INT32_MAX && place[1] >= 0 && place[1] <= INT64_MAX / 2, "a count is out of range")) return 0;
    const Py_ssize_t n = place[0], padded = round_up(n, block_rows);
    if (!(holds(v + BLOCKS, padded * book->size, 1) && holds(v + TERMS, (book->metric == L2 ? 3 : 2) * padded, 4) &&
          holds(v + BLOCK_ERRORS, padded / block_rows, 4) && holds(v + STARTS, groups + 1, 4) && (!v[ROWS].len || holds(v + ROWS, n, 4))))
        return 0;
    float* terms = v[TERMS].buf;
    *segment = (Segment){n, place[1], v[BLOCKS].buf, terms, terms + padded, book->metric == L2 ? terms + 2 * padded : NULL,
                         v[BLOCK_ERRORS].buf, v[STARTS].buf, v[ROWS].len ? v[ROWS].buf : NULL};
    int in_range = 1;
    for (Py_ssize_t at = 0; at <= groups; ++at) in_range &= (uint32_t)segment->starts[at] <= (uint32_t)n;
    return require(in_range, "a cluster is out of range");
}

static PyObject* prepare(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { CODES = BOOK_ARRAYS + SEGMENT_ARRAYS, COUNT };
    const CodeKernels* kernel;
    PyObject *book_arrays, *segment_arrays;
    Py_buffer v[COUNT] = {{0}};
    Py_ssize_t first, stop;
    int is_rough;
    Codebook book;
    Segment segment;
    if (!PyArg_ParseTuple(arguments, "O&OOy*nnp", to_code_kernels, &kernel, &book_arrays, &segment_arrays, v + CODES, &first, &stop, &is_rough))
        return NULL;
    const Py_ssize_t block_rows = 4 * kernel->lanes;
    int valid = get_codebook(kernel, book_arrays, v, &book) && get_segment(kernel, &book, segment_arrays, v + BOOK_ARRAYS, &segment) &&
                holds(v + CODES, segment.n * book.size, 1) &&
                require(first >= 0 && first <= stop && stop <= round_up(segment.n, block_rows) / block_rows && !(is_rough && book.clusters),
                        "a count is out of range");
    for (Py_ssize_t at = valid ? first * block_rows : 0; valid && segment.rows && at < stop * block_rows && at < segment.n; ++at)
        valid = require(segment.rows[at] >= 0 && segment.rows[at] < segment.n, "a row is out of range");
    char* scratch = valid ? PyMem_Malloc(scratch_bytes(&book)) : NULL;
    if (!scratch) return released(valid ? PyErr_NoMemory() : NULL, v, COUNT);
    PyThreadState* thread = PyEval_SaveThread();
    kernel->prepare(&book, v[CODES].buf, &segment, first, stop, is_rough, scratch);
    PyEval_RestoreThread(thread);
    PyMem_Free(scratch);
    return released(none_if(1), v, COUNT);
}

static PyObject* scan(PyObject* Py_UNUSED(module), PyObject* arguments) {
    enum { QUERIES = BOOK_ARRAYS, ALLOWED, COSTS, HIT_ROWS, SEGMENTS, MOST_SEGMENTS = 48 };
    const CodeKernels* kernel;
    PyObject *book_arrays, *tuples;
    Py_buffer v[SEGMENTS + MOST_SEGMENTS * SEGMENT_ARRAYS] = {{0}};
    Codebook book;
    Segment segments[MOST_SEGMENTS];
    Search search = {.segments = segments};
    if (!PyArg_ParseTuple(arguments, "O&OO!y*y*nndw*w*", to_code_kernels, &kernel, &book_arrays, &PyTuple_Type, &tuples, v + QUERIES,
                          v + ALLOWED, &search.k, &search.probes, &search.margin, v + COSTS, v + HIT_ROWS))
        return NULL;
    search.allowed = v[ALLOWED].len ? v[ALLOWED].buf : NULL, search.allowed_count = v[ALLOWED].len;
    int valid = get_codebook(kernel, book_arrays, v, &book) &&
                require(book.d > 0 && search.k > 0 && search.k <= INT32_MAX && PyTuple_Size(tuples) <= MOST_SEGMENTS, "a count is out of range");
    for (Py_ssize_t at = 0; valid && at < PyTuple_Size(tuples); search.segment_count = ++at)
        valid = get_segment(kernel, &book, PyTuple_GetItem(tuples, at), v + SEGMENTS + at * SEGMENT_ARRAYS, segments + at);
    const int used = SEGMENTS + (int)search.segment_count * SEGMENT_ARRAYS;
    const Py_ssize_t count = valid ? v[QUERIES].len / 8 / book.d : 0, k = search.k;
    valid = valid && holds_doubles(v + QUERIES, count * book.d) && holds_doubles(v + COSTS, count * k) && holds(v + HIT_ROWS, count * k, 8);
    char* scratch = valid ? PyMem_Malloc(scratch_bytes(&book)) : NULL;
    if (!scratch) return released(valid ? PyErr_NoMemory() : NULL, v, used);
    PyThreadState* thread = PyEval_SaveThread();
    for (Py_ssize_t at = 0; valid && at < count; ++at) {
        const Hits hits = {(double*)v[COSTS].buf + at * k, (int64_t*)v[HIT_ROWS].buf + at * k};
        valid = kernel->scan(&book, &search, (double*)v[QUERIES].buf + at * book.d, hits, scratch);
    }
    PyEval_RestoreThread(thread);
    PyMem_Free(scratch);
    return released(PyBool_FromLong(valid), v, used);
}

static PyObject* lanes(PyObject* Py_UNUSED(module), PyObject* name) {
    const CodeKernels* kernel;
    return to_code_kernels(name, &kernel) ? PyLong_FromLong(kernel->lanes) : NULL;
}

PyMethodDef codec_methods[] = {
    {"lanes", lanes, METH_O, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"prepare", prepare, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
