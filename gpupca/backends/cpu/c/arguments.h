// What the files that face Python share.
#ifndef GPUPCA_ARGUMENTS_H
#define GPUPCA_ARGUMENTS_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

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

PyObject* sparse_scatter(PyObject* module, PyObject* arguments);
PyObject* sparse_product(PyObject* module, PyObject* arguments);

#endif
