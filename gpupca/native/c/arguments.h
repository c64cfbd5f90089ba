// What the bindings share. Each checks every size that its kernel relies on, and then calls it with
// the interpreter lock released. extension.pyi has their signatures.
#ifndef GPUPCA_ARGUMENTS_H
#define GPUPCA_ARGUMENTS_H

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>

#include "rows.h"

static inline int require(int condition, const char* message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static inline int holds(const Py_buffer* view, Py_ssize_t count, Py_ssize_t size) {
    return require(view->len == count * size && (!count || (uintptr_t)view->buf % size == 0),
                   "an array has the wrong size or alignment");
}

static inline int holds_doubles(const Py_buffer* view, Py_ssize_t count) {
    return holds(view, count, 8);
}

// Gives `result`, having released the views.
static inline PyObject* released(PyObject* result, Py_buffer* views, int count) {
    while (count) PyBuffer_Release(views + --count);
    return result;
}

static inline PyObject* none_if(int is_done) { return is_done ? Py_NewRef(Py_None) : NULL; }

// For the format "O&": from an instruction set's name to a feature's table of kernels.
int to_sum_kernels(PyObject* name, void* table);
int to_code_kernels(PyObject* name, void* table);

extern PyMethodDef backend_methods[], codec_methods[];

#endif
