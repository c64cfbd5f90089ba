// Products of sparse rows, in float64. Every index is checked before it is used.

#include "arguments.h"

#include <string.h>

// Compressed rows, or compressed columns: line r has entries starts[r] to starts[r + 1].
typedef struct {
    Py_buffer starts, indices, values;  // int32, int32 and double
} Compressed;

static Py_ssize_t line_count(const Compressed* matrix) { return matrix->starts.len / 4 - 1; }

static int is_sound(const Compressed* matrix) {
    const Py_ssize_t lines = line_count(matrix), entries = matrix->indices.len / 4;
    if (!(require(lines >= 0, "there are no starts") && holds(&matrix->starts, lines + 1, 4) &&
          holds(&matrix->indices, entries, 4) && holds_doubles(&matrix->values, entries)))
        return 0;
    const int32_t* starts = matrix->starts.buf;
    int in_order = starts[0] >= 0 && starts[lines] <= entries;
    for (Py_ssize_t line = 0; line < lines; ++line) in_order &= starts[line] <= starts[line + 1];
    return require(in_order, "a sparse matrix's starts are out of order");
}

static void release(Compressed* matrix) {
    PyBuffer_Release(&matrix->starts);
    PyBuffer_Release(&matrix->indices);
    PyBuffer_Release(&matrix->values);
}

static PyObject* outcome(int valid, int in_range) {
    return valid && require(in_range, "a sparse matrix's index is out of range") ? Py_NewRef(Py_None) : NULL;
}

enum { LONGEST_SUM = 1024 };  // a longer float64 sum of repeated values could drift past 1e-12

// Row j of the lower triangle is Σ x[r][j] · x[r][:j + 1], over the entries of column j. It is
// built in `line`, which stays in cache. Rows' indices are sorted.
static int add_scatter(const Compressed* rows, const Compressed* columns, Py_ssize_t first,
                       Py_ssize_t step, double* restrict line, double* restrict scatter) {
    const int32_t *row_starts = rows->starts.buf, *column_of = rows->indices.buf;
    const int32_t *column_starts = columns->starts.buf, *row_of = columns->indices.buf;
    const double *by_row = rows->values.buf, *by_column = columns->values.buf;
    const Py_ssize_t n = line_count(rows), d = line_count(columns);
    for (Py_ssize_t j = first; j < d; j += step)
        for (Py_ssize_t at = column_starts[j], end = column_starts[j + 1]; at < end;) {
            memset(line, 0, (size_t)(j + 1) * sizeof *line);
            for (int terms = 0; terms < LONGEST_SUM && at < end; ++terms, ++at) {
                const int32_t row = row_of[at];
                if (row < 0 || row >= n) return 0;
                const Py_ssize_t stop = row_starts[row + 1];
                for (Py_ssize_t e = row_starts[row]; e < stop && (uint32_t)column_of[e] <= j; ++e)
                    line[column_of[e]] += by_column[at] * by_row[e];
            }
            for (Py_ssize_t i = 0; i <= j; ++i) scatter[j * d + i] += line[i];
        }
    return 1;
}

PyObject* sparse_scatter(PyObject* Py_UNUSED(module), PyObject* arguments) {
    Compressed rows, columns;
    Py_buffer line, scatter;
    Py_ssize_t first, step;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*y*y*nnw*w*", &rows.starts, &rows.indices, &rows.values,
                          &columns.starts, &columns.indices, &columns.values, &first, &step, &line,
                          &scatter))
        return NULL;
    const Py_ssize_t d = line_count(&columns);
    const int valid = is_sound(&rows) && is_sound(&columns) && holds_doubles(&line, d) &&
                      holds_doubles(&scatter, d * d) &&
                      require(first >= 0 && step > 0 && step <= INT32_MAX, "a count is out of range");
    int in_range = 0;
    if (valid) {
        PyThreadState* thread = PyEval_SaveThread();
        in_range = add_scatter(&rows, &columns, first, step, line.buf, scatter.buf);
        PyEval_RestoreThread(thread);
    }
    release(&rows);
    release(&columns);
    PyBuffer_Release(&line);
    PyBuffer_Release(&scatter);
    return outcome(valid, in_range);
}

// Vectors are taken eight at once: a cache line for each column. Columns are taken in strips whose
// lines stay in the second-level cache, and rows in groups that each use a strip many times.
enum { WIDTH = 8, STRIP_COLUMNS = 6144, GROUP_ROWS = 8192, LEAST_VISIT = 4, AHEAD = 4 };

// Two doubles are a vector on every 64-bit processor.
typedef double Pair __attribute__((vector_size(16), aligned(8), may_alias));
typedef struct {
    Pair pairs[WIDTH / 2];
} Line;

typedef struct {
    Line scores[GROUP_ROWS];
    int32_t next[GROUP_ROWS];  // each row's first entry beyond the strips so far
} Group;

// scores += x · lines for each of `n` rows; or if `spreads`, lines += xᵀ · scores.
static inline __attribute__((always_inline)) int sweep(
    const Compressed* rows, Py_ssize_t first, Py_ssize_t n, Py_ssize_t d, Py_ssize_t strip,
    Line* restrict lines, Group* restrict group, int spreads) {
    const int32_t* starts = (const int32_t*)rows->starts.buf + first;
    const uint32_t* column_of = rows->indices.buf;
    const double* values = rows->values.buf;
    memcpy(group->next, starts, (size_t)n * sizeof *starts);
    for (Py_ssize_t left = 0; left < d; left += strip) {
        const Py_ssize_t right = left + strip < d ? left + strip : d;
        for (Py_ssize_t row = 0; row < n; ++row) {
            const Py_ssize_t later = group->next[row + AHEAD < n ? row + AHEAD : row];
            __builtin_prefetch(column_of + later);
            __builtin_prefetch(values + later);
            Line score = group->scores[row];
            Py_ssize_t e = group->next[row];
            for (const Py_ssize_t stop = starts[row + 1]; e < stop && column_of[e] < right; ++e) {
                Pair* line = lines[column_of[e]].pairs;
                const double value = values[e];
                for (int v = 0; v < WIDTH / 2; ++v)
                    if (spreads) line[v] += value * score.pairs[v];
                    else score.pairs[v] += value * line[v];
            }
            group->next[row] = (int32_t)e;
            if (!spreads) group->scores[row] = score;
        }
    }
    return !memcmp(group->next, starts + 1, (size_t)n * sizeof *starts);  // or an index was beyond d
}

// For each row x: t = w (xV − centre), then out += xᵀt and total += t.
static int add_product(const Compressed* rows, const double* weights, Py_ssize_t d, Line* vectors,
                       const Line* centre, Line* out, Line* total, Group* group) {
    const Py_ssize_t n = line_count(rows), most = rows->indices.len / 4 / (LEAST_VISIT * n + 1);
    const Py_ssize_t strips = 1 + (d / STRIP_COLUMNS < most ? d / STRIP_COLUMNS : most);
    for (Py_ssize_t first = 0; first < n; first += GROUP_ROWS) {
        const Py_ssize_t count = n - first < GROUP_ROWS ? n - first : GROUP_ROWS;
        memset(group->scores, 0, (size_t)count * sizeof(Line));
        if (!sweep(rows, first, count, d, d / strips + 1, vectors, group, 0)) return 0;
        for (Py_ssize_t row = 0; row < count; ++row)
            for (int v = 0; v < WIDTH / 2; ++v) {
                Pair* score = group->scores[row].pairs + v;
                total->pairs[v] += *score = (*score - centre->pairs[v]) * weights[first + row];
            }
        sweep(rows, first, count, d, d / strips + 1, out, group, 1);
    }
    return 1;
}

PyObject* sparse_product(PyObject* Py_UNUSED(module), PyObject* arguments) {
    Compressed rows;
    Py_buffer weights, vectors, centre, out, total;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*y*y*w*w*", &rows.starts, &rows.indices, &rows.values,
                          &weights, &vectors, &centre, &out, &total))
        return NULL;
    const Py_ssize_t d = vectors.len / 8 / WIDTH;
    const int valid = is_sound(&rows) && holds_doubles(&weights, line_count(&rows)) &&
                      holds_doubles(&vectors, d * WIDTH) && holds_doubles(&centre, WIDTH) &&
                      holds_doubles(&out, d * WIDTH) && holds_doubles(&total, WIDTH);
    Group* group = valid ? PyMem_Malloc(sizeof *group) : NULL;
    int in_range = 0;
    if (group) {
        PyThreadState* thread = PyEval_SaveThread();
        in_range = add_product(&rows, weights.buf, d, vectors.buf, centre.buf, out.buf, total.buf, group);
        PyEval_RestoreThread(thread);
        PyMem_Free(group);
    }
    release(&rows);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&vectors);
    PyBuffer_Release(&centre);
    PyBuffer_Release(&out);
    PyBuffer_Release(&total);
    return valid && !group ? PyErr_NoMemory() : outcome(valid, in_range);
}
