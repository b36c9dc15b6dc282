/* The CPython side of a call: checks the arguments, allocates the results and runs the program.

   Only the usual call is handled here: contiguous, aligned NumPy arrays of the right types, by
   position. Anything else goes to the subclass's `_call_converted`, and a failure to its `_fail`,
   so every conversion and every message is written in Python. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <pthread.h>
#include <unistd.h>

#include "extension/dlpack.h"
#include "extension/interrupts.h"
#include "extension/mapping.h"
#include "internal.h"

/* Under this many cycles, releasing the GIL would cost more than it lets other threads gain. */
#define TINY_CYCLES 20000
/* Smaller results are NumPy's own, from its cache of small blocks. */
#define OWN_MEMORY_FROM 1024

typedef struct {
    PyObject_HEAD
    const tsm_program *program;
    PyObject *input_dtypes, *output_dtypes;
} Caller;

/* The allocation census, which the GIL guards. allocations.py names the classes. */
enum { CODE, CONSTANTS, WORKSPACE, DEVICE, CLASSES };
static struct { long long live, peak; } counters[CLASSES];

static void add_to(int kind, long long change) {
    counters[kind].live += change;
    if (counters[kind].live > counters[kind].peak) counters[kind].peak = counters[kind].live;
}

static void release_capsule(PyObject *capsule) { tsm_release(PyCapsule_GetPointer(capsule, NULL)); }

/* It takes over `memory`, which is from tsm_allocate, or null to let NumPy allocate. */
static PyObject *array_over(void *memory, PyObject *dtype, int rank, npy_intp *shape) {
    PyObject *owner = NULL;
    if (memory && !(owner = PyCapsule_New(memory, NULL, release_capsule))) {
        tsm_release(memory);
        return NULL;
    }
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank,
                                           shape, NULL, memory, memory ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!array) Py_XDECREF(owner);
    else if (owner && PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    return array;
}

static PyObject *new_array(PyObject *dtype, int rank, npy_intp *shape, int64_t bytes) {
    void *memory = NULL;
    if (bytes >= OWN_MEMORY_FROM && !(memory = tsm_allocate((size_t)bytes))) return PyErr_NoMemory();
    return array_over(memory, dtype, rank, shape);
}

static int is_ready(Caller *self, PyObject *inputs, int64_t position) {
    PyObject *object = PyTuple_GET_ITEM(inputs, position);
    PyObject *dtype = PyTuple_GET_ITEM(self->input_dtypes, position);
    if (!PyArray_CheckExact(object)) return 0;
    PyArrayObject *array = (PyArrayObject *)object;
    for (int64_t i = 0; !PyArray_ISWRITEABLE(array) && i < self->program->donation_count; i++)
        if (self->program->donations[i].first == position) return 0;
    return PyArray_NDIM(array) == self->program->inputs[position].rank &&
           PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO) &&
           ((PyObject *)PyArray_DESCR(array) == dtype ||
            PyArray_EquivTypes(PyArray_DESCR(array), (PyArray_Descr *)dtype));
}

static int has_count(Caller *self, PyObject *inputs) {
    return self->program && PyTuple_GET_SIZE(inputs) == self->program->input_count;
}

static int are_ready(Caller *self, PyObject *inputs) {
    if (!has_count(self, inputs)) return 0;
    for (int64_t i = 0; i < self->program->input_count; i++)
        if (!is_ready(self, inputs, i)) return 0;
    return 1;
}

static PyObject *new_result(Caller *self, int64_t position, const int64_t *registers) {
    const tsm_tensor *output = &self->program->outputs[position];
    PyObject *dtype = PyTuple_GET_ITEM(self->output_dtypes, position);
    npy_intp shape[TSM_MAX_RANK];
    for (int64_t axis = 0; axis < output->rank; axis++) shape[axis] = registers[output->shape[axis]];
    if (output->block < 0) return new_array(dtype, (int)output->rank, shape, registers[output->bytes]);
    return array_over((void *)(intptr_t)registers[output->block], dtype, (int)output->rank, shape);
}

/* Adds the results that the run has allocated. Whether all could be made. */
static int add_open_results(Caller *self, PyObject *results, const int64_t *registers) {
    int is_whole = 1;
    for (int64_t i = 0; i < self->program->output_count; i++) {
        const tsm_register block = self->program->outputs[i].block;
        PyObject *array = NULL;
        if (block < 0) continue;
        if (!is_whole) tsm_release((void *)(intptr_t)registers[block]);
        else if ((array = new_result(self, i, registers))) PyTuple_SET_ITEM(results, i, array);
        else is_whole = 0;
    }
    return is_whole;
}

static PyObject *new_results(Caller *self, PyObject *inputs, const int64_t *registers) {
    PyObject *results = PyTuple_New(self->program->output_count);
    for (int64_t i = 0; results && i < self->program->donation_count; i++) {
        const tsm_pair donation = self->program->donations[i];
        PyTuple_SET_ITEM(results, donation.second, Py_NewRef(PyTuple_GET_ITEM(inputs, donation.first)));
    }
    int64_t bytes = registers[self->program->workspace_bytes];
    for (int64_t i = 0; results && i < self->program->output_count; i++) {
        const tsm_tensor *output = &self->program->outputs[i];
        if (PyTuple_GET_ITEM(results, i) || output->block >= 0) continue;
        bytes = tsm_add_bytes(bytes, registers[output->bytes]);
        PyObject *array = new_result(self, i, registers);
        if (array) PyTuple_SET_ITEM(results, i, array);
        else Py_CLEAR(results);
    }
    if (!tsm_can_hold(bytes)) Py_CLEAR(results);
    return results;
}

/* Runs the handlers of pending signals, in a thread that has released the GIL. */
static int handler_raised(void *state) {
    const pid_t process = getpid();
    PyEval_RestoreThread(state);
    if (!PyErr_CheckSignals() && getpid() != process) /* it lacks the tasks that workers had begun */
        PyErr_SetString(PyExc_RuntimeError, "a call cannot go on in a signal handler's forked child");
    const int raised = PyErr_Occurred() != NULL;
    PyEval_SaveThread();
    return raised;
}

/* A kernel that calls the Python object sizes[0] with the addresses of its other buffers and sizes.
   buffers[0] is the status word. An exception stays with the thread until the call has ended. */
static void call_python(void *const *buffers, const int64_t *sizes, int64_t Py_UNUSED(task),
                        void *Py_UNUSED(scratch)) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *done = PyObject_CallFunction((PyObject *)(intptr_t)sizes[0], "KK",
                                           (unsigned long long)(uintptr_t)(buffers + 1),
                                           (unsigned long long)(uintptr_t)(sizes + 1));
    if (!done) *(int32_t *)buffers[0] = TSM_STOPPED;
    Py_XDECREF(done);
    PyGILState_Release(state);
}

static int run_whole(const tsm_program *program, int64_t *registers, void **inputs,
                     void **outputs, void *workspace, tsm_timing *timings) {
    const int is_tiny = registers[program->cycles] < TINY_CYCLES;
    const int is_polled = !is_tiny && on_main_thread();
    PyThreadState *state = is_tiny ? NULL : PyEval_SaveThread();
    const int status = tsm_execute(program, registers, inputs, outputs, workspace, timings,
                                   is_polled ? handler_raised : NULL, state);
    if (state) PyEval_RestoreThread(state);
    return status;
}

/* Runs a straight line of launches one at a time, and calls `after` with the position of each. */
static int run_in_pieces(const tsm_program *program, int64_t *registers, void **inputs,
                         void **outputs, void *workspace, PyObject *after) {
    tsm_program piece = *program;
    piece.instruction_count = 1;
    for (long at = 0; at < program->launch_count; at++, piece.instructions++) {
        const int status = run_whole(&piece, registers, inputs, outputs, workspace, NULL);
        if (status != TSM_OK) return status;
        PyObject *done = PyObject_CallFunction(after, "l", at);
        if (!done) return TSM_STOPPED;
        Py_DECREF(done);
    }
    return TSM_OK;
}

/* What a call allocated as it ran. Blocks only grow until it ends, so this was their peak. */
static int64_t block_bytes(const tsm_program *program, const int64_t *registers) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < program->block_count; i++) bytes += registers[program->blocks[i] + 1];
    return bytes;
}

static PyObject *run_with(Caller *self, int64_t *registers, PyObject *arguments, PyObject *given,
                          tsm_timing *timings, PyObject *after) {
    const tsm_program *program = self->program;
    const int64_t *shapes[program->input_count + 1];
    void *inputs[program->input_count + 1], *outputs[program->output_count + 1];
    for (int64_t i = 0; i < program->input_count; i++) {
        PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(arguments, i);
        shapes[i] = (const int64_t *)PyArray_DIMS(array);
        inputs[i] = PyArray_DATA(array);
    }
    int status = tsm_bind(program, shapes, inputs, registers);
    if (status == TSM_OK) {
        PyObject *results = given == Py_None ? new_results(self, arguments, registers) : Py_NewRef(given);
        const int64_t bytes = registers[program->workspace_bytes];
        void *workspace = results && bytes ? tsm_allocate_workspace((size_t)bytes) : NULL;
        status = TSM_NO_MEMORY;
        if (results && (workspace || !bytes)) {
            for (int64_t i = 0; i < program->output_count; i++) {
                PyObject *array = PyTuple_GET_ITEM(results, i);
                outputs[i] = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
            }
            add_to(WORKSPACE, bytes);
            status = after && program->instruction_count == program->launch_count
                         ? run_in_pieces(program, registers, inputs, outputs, workspace, after)
                         : run_whole(program, registers, inputs, outputs, workspace, timings);
            tsm_release(workspace);
            const int64_t grown = status == TSM_OK ? block_bytes(program, registers) : 0;
            add_to(WORKSPACE, grown);
            add_to(WORKSPACE, -bytes - grown);
        }
        if (status == TSM_OK && !add_open_results(self, results, registers)) status = TSM_NO_MEMORY;
        if (status == TSM_OK) return results;
        Py_XDECREF(results);
        if (status == TSM_STOPPED) return NULL;
        PyErr_Clear();
    }
    return PyObject_CallMethod((PyObject *)self, "_fail", "iOy#", status, arguments, registers,
                               (Py_ssize_t)sizeof *registers * program->register_count);
}

/* The tuple of results. `given` is a checked tuple of arrays to write into, or None. */
static PyObject *run(Caller *self, PyObject *arguments, PyObject *given, tsm_timing *timings,
                     PyObject *after) {
    int64_t few[TSM_STACK_REGISTERS], *registers = few;
    if (self->program->register_count > TSM_STACK_REGISTERS &&
        !(registers = PyMem_New(int64_t, self->program->register_count)))
        return PyObject_CallMethod((PyObject *)self, "_fail", "iOy", TSM_NO_MEMORY, arguments, "");
    PyObject *results = run_with(self, registers, arguments, given, timings, after);
    if (registers != few) PyMem_Free(registers);
    return results;
}

static PyObject *caller_call(PyObject *object, PyObject *arguments, PyObject *named) {
    Caller *self = (Caller *)object;
    if ((named && PyDict_GET_SIZE(named)) || !are_ready(self, arguments))
        return PyObject_CallMethod(object, "_call_converted", "OO", arguments, named ? named : Py_None);
    PyObject *results = run(self, arguments, Py_None, NULL, NULL);
    if (results && PyTuple_GET_SIZE(results) == 1)
        Py_SETREF(results, Py_NewRef(PyTuple_GET_ITEM(results, 0)));
    return results;
}

static PyObject *caller_run(PyObject *object, PyObject *arguments) {
    PyObject *inputs, *outputs, *after = NULL;
    unsigned long long timings;
    if (!PyArg_ParseTuple(arguments, "O!OK|O", &PyTuple_Type, &inputs, &outputs, &timings, &after))
        return NULL;
    if (!are_ready((Caller *)object, inputs))
        return PyErr_Format(PyExc_TypeError, "the inputs were not converted");
    return run((Caller *)object, inputs, outputs, (tsm_timing *)(uintptr_t)timings, after);
}

/* The positions of the arguments that have to be converted. */
static PyObject *caller_unready(PyObject *object, PyObject *inputs) {
    Caller *self = (Caller *)object;
    if (!PyTuple_Check(inputs) || !has_count(self, inputs))
        return PyErr_Format(PyExc_TypeError, "expected a tuple with a value for each input");
    PyObject *positions = PyList_New(0);
    for (int64_t i = 0; positions && i < self->program->input_count; i++) {
        if (is_ready(self, inputs, i)) continue;
        PyObject *position = PyLong_FromLongLong(i);
        if (!position || PyList_Append(positions, position) < 0) Py_CLEAR(positions);
        Py_XDECREF(position);
    }
    return positions;
}

static PyObject *caller_attach(PyObject *object, PyObject *arguments) {
    Caller *self = (Caller *)object;
    unsigned long long address;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(arguments, "KO!O!", &address, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs))
        return NULL;
    self->program = (const tsm_program *)(uintptr_t)address;
    Py_XSETREF(self->input_dtypes, Py_NewRef(inputs));
    Py_XSETREF(self->output_dtypes, Py_NewRef(outputs));
    Py_RETURN_NONE;
}

static void caller_dealloc(PyObject *object) {
    Py_XDECREF(((Caller *)object)->input_dtypes);
    Py_XDECREF(((Caller *)object)->output_dtypes);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef caller_methods[] = {
    {"_attach", caller_attach, METH_VARARGS, NULL},
    {"_unready", caller_unready, METH_O, NULL},
    {"_run", caller_run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject caller_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "tensmith_runtime._native.Caller",
    .tp_basicsize = sizeof(Caller),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = caller_dealloc,
    .tp_call = caller_call,
    .tp_methods = caller_methods,
};

static PyObject *available_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(tsm_available_threads());
}

static PyObject *cpu_features(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *all = PyDict_New();
    const char *name;
    for (size_t i = 0; all && (name = tsm_feature_name(i)); i++)
        if (PyDict_SetItemString(all, name, tsm_lacks_feature(name) ? Py_False : Py_True) < 0)
            Py_CLEAR(all);
    return all;
}

static PyObject *allocate(PyObject *Py_UNUSED(module), PyObject *size) {
    npy_intp bytes = PyLong_AsSsize_t(size);
    if (bytes == -1 && PyErr_Occurred()) return NULL;
    PyObject *byte = (PyObject *)PyArray_DescrFromType(NPY_UINT8);
    PyObject *array = new_array(byte, 1, &bytes, bytes);
    Py_DECREF(byte);
    return array;
}

static PyObject *count(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned char kind;
    long long change;
    if (!PyArg_ParseTuple(arguments, "bL", &kind, &change)) return NULL;
    if (kind >= CLASSES) return PyErr_Format(PyExc_ValueError, "there is no class %d", kind);
    add_to(kind, change);
    Py_RETURN_NONE;
}

static PyObject *census(PyObject *Py_UNUSED(module), PyObject *reset_peaks) {
    const int reset = PyObject_IsTrue(reset_peaks);
    PyObject *all = reset < 0 ? NULL : PyList_New(CLASSES);
    for (int kind = 0; all && kind < CLASSES; kind++) {
        PyObject *pair = Py_BuildValue("LL", counters[kind].live, counters[kind].peak);
        if (pair) PyList_SET_ITEM(all, kind, pair);
        else Py_CLEAR(all);
        if (reset) counters[kind].peak = counters[kind].live;
    }
    return all;
}

static PyObject *borrow_team(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long start, number;
    tsm_team team;
    if (!PyArg_ParseTuple(arguments, "KKi", &start, &number, &team.size)) return NULL;
    team.start = (void (*)(void (*)(void *), void *, unsigned, unsigned))(uintptr_t)start;
    team.number = (int (*)(void))(uintptr_t)number;
    tsm_borrow_team(team);
    Py_RETURN_NONE;
}

static PyMethodDef module_methods[] = {
    {"borrow_team", borrow_team, METH_VARARGS, NULL},
    {"count", count, METH_VARARGS, NULL},
    {"census", census, METH_O, NULL},
    {"available_threads", available_threads, METH_NOARGS, NULL},
    {"cpu_features", cpu_features, METH_NOARGS, NULL},
    {"allocate", allocate, METH_O, NULL},
    {"call_interruptibly", call_interruptibly, METH_VARARGS, NULL},
    {"call_as_finalizer", call_as_finalizer, METH_O, NULL},
    {"dlpack_capsule", dlpack_capsule, METH_VARARGS, NULL},
    {"release", release, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module_definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "tensmith_runtime._native",
    .m_size = -1,
    .m_methods = module_methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    PyObject *module = PyModule_Create(&module_definition);
    if (module && (find_main_thread() < 0 || PyModule_AddType(module, &caller_type) < 0 ||
                   PyModule_AddType(module, &mapping_type) < 0 ||
                   PyModule_AddIntConstant(module, "CALL_PYTHON", (long)(intptr_t)call_python) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_THREADS", TSM_MAX_THREADS) < 0))
        Py_CLEAR(module);
    return module;
}
