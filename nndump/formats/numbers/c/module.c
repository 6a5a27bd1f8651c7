/* The codec as a Python module, on the stable ABI. codec.py describes its functions. Each releases the GIL. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdio.h>
#include <string.h>

#include "codec.h"

static bool type_of(const Py_buffer *view, Type *type) {
    const char *code = view->format;
    if (!code || strlen(code) != 1 || !strchr("fBbhilq", *code) || (uintptr_t)view->buf % (size_t)view->itemsize)
        return false;
    Py_ssize_t width = view->itemsize;
    *type = *code == 'f'   ? FLOAT32
            : *code == 'B' ? UINT8
            : width == 1   ? INT8
            : width == 2   ? INT16
            : width == 4   ? INT32
                           : INT64;
    return true;
}

/* On success the caller must release `view`. */
static bool borrow_array(PyObject *object, int flags, Py_buffer *view, Array *array) {
    if (PyObject_GetBuffer(object, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return false;
    if (!type_of(view, &array->type)) {
        PyBuffer_Release(view);
        PyErr_SetString(PyExc_TypeError, "expected an aligned array of float32, uint8 or a signed integer type");
        return false;
    }
    array->data = view->buf;
    array->size = (size_t)(view->len / view->itemsize);
    return true;
}

static PyObject *count(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer text;
    size_t tokens;
    if (!PyArg_ParseTuple(arguments, "y*", &text))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    tokens = fastest_parser()->count(text.buf, (size_t)text.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    return PyLong_FromSize_t(tokens);
}

static PyObject *parse(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer text, view;
    PyObject *target, *result = NULL;
    Array out;
    if (!PyArg_ParseTuple(arguments, "y*O", &text, &target))
        return NULL;
    if (borrow_array(target, PyBUF_WRITABLE, &view, &out)) {
        ptrdiff_t bad;
        Py_BEGIN_ALLOW_THREADS
        bad = fastest_parser()->parse(text.buf, (size_t)text.len, out);
        Py_END_ALLOW_THREADS
        PyBuffer_Release(&view);
        result = PyLong_FromSsize_t(bad);
    }
    PyBuffer_Release(&text);
    return result;
}

static PyObject *format(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source;
    Py_buffer view;
    Array values;
    char separator;
    Py_ssize_t row, column;
    size_t length = 0;
    if (!PyArg_ParseTuple(arguments, "Ocnn", &source, &separator, &row, &column) ||
        !borrow_array(source, 0, &view, &values))
        return NULL;
    char *text = values.size < PY_SSIZE_T_MAX / MAX_PRINTED ? PyMem_Malloc(values.size * MAX_PRINTED) : NULL;
    if (text) {
        Py_BEGIN_ALLOW_THREADS
        length = format_values(values, separator, (size_t)row, (size_t)column, text);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&view);
    PyObject *result = text ? PyBytes_FromStringAndSize(text, (Py_ssize_t)length) : PyErr_NoMemory();
    PyMem_Free(text);
    return result;
}

static PyMethodDef METHODS[] = {
    {"count", count, METH_VARARGS, NULL},
    {"parse", parse, METH_VARARGS, NULL},
    {"format", format, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = METHODS};

PyMODINIT_FUNC PyInit__native(void) {
    char name[32];
    snprintf(name, sizeof name, "C, %s", fastest_parser()->name);
    PyObject *module = PyModule_Create(&MODULE);
    if (module && PyModule_AddStringConstant(module, "NAME", name) < 0)
        Py_CLEAR(module);
    return module;
}
