/* A part of extension.c: makes DLPack capsules. A consumer may call the deleter from any thread,
   while an exception is pending, or after Python has shut down, so it has to be C. */

typedef struct {
    uint64_t data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

/* What a capsule points to, from DLPack 1.0 on and before it. */
typedef struct {
    uint32_t major, minor;
    void *manager, (*deleter)(void *);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;
typedef struct {
    dl_tensor tensor;
    void *manager, (*deleter)(void *);
} dl_unversioned;
enum { DL_COPIED = 2 };

typedef struct {
    union { dl_versioned versioned; dl_unversioned unversioned; };
    PyObject *owner;
    int64_t axes[]; /* the shape, and then the strides */
} dl_export;

static void delete_export(void *block) {
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(((dl_export *)block)->owner);
        PyGILState_Release(state);
    }
    free(block);
}

/* A consumer renames the capsule that it takes, and then calls the deleter itself. */
static void delete_unless_taken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor") || PyCapsule_IsValid(capsule, "dltensor_versioned"))
        delete_export(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static PyObject *dlpack_capsule(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owner, *axes;
    dl_tensor tensor = {0};
    int is_versioned, is_copy;
    if (!PyArg_ParseTuple(arguments, "OK(ii)(bbH)Spp", &owner, &tensor.data, &tensor.device_type,
                          &tensor.device_id, &tensor.code, &tensor.bits, &tensor.lanes, &axes,
                          &is_versioned, &is_copy))
        return NULL;
    const size_t bytes = (size_t)PyBytes_GET_SIZE(axes);
    dl_export *block = malloc(sizeof *block + bytes);
    if (!block) return PyErr_NoMemory();
    block->owner = Py_NewRef(owner);
    tensor.rank = (int32_t)(bytes / (2 * sizeof(int64_t)));
    tensor.shape = memcpy(block->axes, PyBytes_AS_STRING(axes), bytes);
    tensor.strides = tensor.shape + tensor.rank;
    if (is_versioned)
        block->versioned = (dl_versioned){1, 0, owner, delete_export, is_copy ? DL_COPIED : 0, tensor};
    else block->unversioned = (dl_unversioned){tensor, owner, delete_export};
    const char *name = is_versioned ? "dltensor_versioned" : "dltensor";
    PyObject *capsule = PyCapsule_New(block, name, delete_unless_taken);
    if (!capsule) delete_export(block);
    return capsule;
}
