/* A part of extension.c: a whole file as a read-only buffer. mapping.py says why. */
#include <sys/mman.h>

typedef struct {
    PyObject_HEAD
    char *start;
    Py_ssize_t bytes;
} Mapping;

static PyObject *mapping_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    int descriptor;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "in", &descriptor, &bytes)) return NULL;
    char *start = mmap(NULL, (size_t)bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    Mapping *self = PyObject_New(Mapping, type);
    if (self) self->start = start, self->bytes = bytes;
    else munmap(start, (size_t)bytes);
    return (PyObject *)self;
}

static void mapping_dealloc(PyObject *object) {
    munmap(((Mapping *)object)->start, (size_t)((Mapping *)object)->bytes);
    PyObject_Free(object);
}

static int mapping_buffer(PyObject *object, Py_buffer *view, int flags) {
    const Mapping *self = (Mapping *)object;
    return PyBuffer_FillInfo(view, object, self->start, self->bytes, /* read-only */ 1, flags);
}

/* As that of Python's mmap. */
static PyObject *mapping_madvise(PyObject *object, PyObject *arguments) {
    const Mapping *self = (Mapping *)object;
    int advice;
    Py_ssize_t offset, bytes;
    if (!PyArg_ParseTuple(arguments, "inn", &advice, &offset, &bytes)) return NULL;
    if (offset < 0 || bytes < 0 || bytes > self->bytes - offset)
        return PyErr_Format(PyExc_ValueError, "the bytes lie outside the mapping");
    if (madvise(self->start + offset, (size_t)bytes, advice)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyTypeObject mapping_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "tensmith_runtime._native.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_new = mapping_new,
    .tp_dealloc = mapping_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = mapping_buffer},
    .tp_methods = (PyMethodDef[]){{"madvise", mapping_madvise, METH_VARARGS, NULL}, {0}},
};
