// The Python module: the kernels that this processor can run, and each feature's bindings.

#include "native/c/arguments.h"
#include "kernels.h"

static const Variant* const kernels[] = KERNELS;
enum { KERNEL_COUNT = sizeof kernels / sizeof *kernels };

static int to_table(PyObject* name, size_t offset, const void** table) {
    for (int k = 0; k < KERNEL_COUNT && PyUnicode_Check(name); ++k)
        if (!PyUnicode_CompareWithASCIIString(name, kernels[k]->name) && kernels[k]->is_supported()) {
            *table = (const char*)kernels[k] + offset;
            return 1;
        }
    return require(0, "this processor has no such kernel");
}

int to_sum_kernels(PyObject* name, void* table) { return to_table(name, offsetof(Variant, sums), table); }
int to_code_kernels(PyObject* name, void* table) { return to_table(name, offsetof(Variant, codes), table); }

static PyObject* list_kernels(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
    PyObject* found = PyDict_New();
    for (int k = 0; found && k < KERNEL_COUNT; ++k)
        if (kernels[k]->is_supported() &&
            PyDict_SetItemString(found, kernels[k]->name, kernels[k]->sums.add_rows ? Py_True : Py_False))
            Py_CLEAR(found);
    return found;
}

static PyMethodDef methods[] = {{"kernels", list_kernels, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "extension", .m_methods = methods};

PyMODINIT_FUNC PyInit_extension(void) {
    PyObject* module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, backend_methods) || PyModule_AddFunctions(module, codec_methods)))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);  // it keeps no state
#endif
    return module;
}
