/* A part of extension.c: keeps finalizers from swallowing Ctrl-C.

   Python runs a signal's handler in whichever frame comes next, and discards what a finalizer
   raises. Here such an exception is held, and raised again in the frame after that. No step of this
   can be written in Python, whose first instruction would take the signal. */

/* Only this thread runs signal handlers. Another has no reason to take the GIL during a call, and
   at exit Python would end it there, with the pool still at work on its stack. */
static unsigned long main_thread;
/* The main thread's: what a handler has raised, and whether that has to wait for a release. */
static PyObject *held;
static int is_releasing;

static int on_main_thread(void) { return PyThread_get_thread_ident() == main_thread; }

static void become_main_thread(void) {
    if (!on_main_thread()) is_releasing = 0;
    main_thread = PyThread_get_thread_ident();
}

static int find_main_thread(void) {
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident) main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    pthread_atfork(NULL, NULL, become_main_thread);
    return PyErr_Occurred() ? -1 : 0;
}

static int raise_held(void *Py_UNUSED(nothing)) {
    if (!held || is_releasing) return 0;
    PyObject *error = held;
    held = NULL;
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

static void pass_on(void) {
    if (held && !is_releasing) Py_AddPendingCall(raise_held, NULL);
}

static void hold_what_handlers_raise(void) {
    while (PyErr_CheckSignals() < 0) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        Py_XSETREF(held, error);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
    }
}

/* A sys.unraisablehook. An Exception is the finalizer's own fault, and goes to the `outer` hook. */
static PyObject *unraisable(PyObject *outer, PyObject *report) {
    PyObject *error = PyObject_GetAttrString(report, "exc_value");
    if (!error) return NULL;
    if (!on_main_thread() || !PyExceptionInstance_Check(error) ||
        PyErr_GivenExceptionMatches(error, PyExc_Exception)) {
        Py_DECREF(error);
        return PyObject_CallOneArg(outer, report);
    }
    Py_XSETREF(held, error);
    PyException_SetTraceback(error, Py_None); /* it holds the object that was to go */
    pass_on();
    Py_RETURN_NONE;
}

static PyMethodDef unraisable_method = {"pass_interrupts_on", unraisable, METH_O, NULL};

/* A new reference to the hook that it has put in place, or NULL where none is needed. */
static PyObject *push_hook(void) {
    PyObject *outer = on_main_thread() ? PySys_GetObject("unraisablehook") : NULL;
    if (!outer || !PyCallable_Check(outer)) return NULL;
    PyObject *hook = PyCFunction_New(&unraisable_method, outer);
    if (!hook || PySys_SetObject("unraisablehook", hook) < 0) PyErr_Clear();
    return hook;
}

static void pop_hook(PyObject *hook) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (hook && PySys_GetObject("unraisablehook") == hook)
        PySys_SetObject("unraisablehook", PyCFunction_GetSelf(hook));
    Py_XDECREF(hook);
    PyErr_Restore(type, error, traceback);
}

static PyObject *call_interruptibly(PyObject *Py_UNUSED(module), PyObject *given) {
    PyObject *function, *arguments, *named;
    if (!PyArg_ParseTuple(given, "OO!O!", &function, &PyTuple_Type, &arguments, &PyDict_Type, &named))
        return NULL;
    PyObject *hook = push_hook(), *result = PyObject_Call(function, arguments, named);
    pop_hook(hook);
    return result;
}

/* Calls `action` and drops it, with all that only it holds. An interrupt is raised afterwards. */
static PyObject *finish(PyObject *action) {
    const int is_outermost = on_main_thread() && !is_releasing;
    if (is_outermost) is_releasing = 1;
    hold_what_handlers_raise();
    PyObject *hook = push_hook(), *done = PyObject_CallNoArgs(action);
    if (!done) PyErr_WriteUnraisable(action);
    Py_XDECREF(done);
    Py_DECREF(action);
    pop_hook(hook);
    if (is_outermost) {
        is_releasing = 0;
        pass_on();
    }
    Py_RETURN_NONE;
}

/* Takes an action out of a dict and finishes it, if it is still there. */
static PyObject *release(PyObject *Py_UNUSED(module), PyObject *given) {
    PyObject *actions, *key;
    if (!PyArg_ParseTuple(given, "O!O", &PyDict_Type, &actions, &key)) return NULL;
    /* At exit a driver may have shut down, and the system takes everything back anyway. */
    PyObject *action = Py_IsInitialized() ? Py_XNewRef(PyDict_GetItem(actions, key)) : NULL;
    if (!action) Py_RETURN_NONE;
    PyDict_DelItem(actions, key);
    return finish(action);
}

static PyObject *call_as_finalizer(PyObject *Py_UNUSED(module), PyObject *action) {
    return finish(Py_NewRef(action));
}
