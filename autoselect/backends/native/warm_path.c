/* The warm path without the interpreter: recognising a call, and launching a CPU kernel.

   It reads no torch structure. All that it knows of a tensor comes from the callables that
   extension.py hands to `configure`, so it builds in a moment and suits any torch. Its tables
   are plain Python objects, which the garbage collector already understands. */

#include <Python.h>

#ifdef Py_GIL_DISABLED
#error "the tables rely on the global interpreter lock"
#endif

static PyObject *tensor_type, *parameter_type, *is_nested, *numel, *data_ptr, *allocate;
static PyObject *call_name, *shortcuts_name;

static PyObject *configure(PyObject *module, PyObject *given) {
    if (!PyArg_ParseTuple(given, "OOO!OOO", &tensor_type, &parameter_type, &PyGetSetDescr_Type,
                          &is_nested, &numel, &data_ptr, &allocate))
        return NULL;
    Py_INCREF(given); /* It owns them from now on. */
    Py_RETURN_NONE;
}

/* NULL, with an error set, if the tensor has no memory. */
static void *address_of(PyObject *tensor) {
    PyObject *number = PyObject_Vectorcall(data_ptr, &tensor, 1, NULL);
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (number && !address) PyErr_SetString(PyExc_RuntimeError, "a tensor's storage was freed");
    return address;
}

/* Takes over the reference to `value`. */
static int equals(PyObject *value, PyObject *expected) {
    int equal = value == expected;
    if (value && !equal) equal = PyObject_RichCompareBool(value, expected, Py_EQ) > 0;
    Py_XDECREF(value);
    return equal;
}

/* The fields of a Shortcut in runtime/shortcuts.py. */
enum { SHORTCUT_PLAN, GUARD, MODES };

static int fits(PyObject *shortcut, PyObject *operands) {
    PyObject *guard = PyTuple_GET_ITEM(shortcut, GUARD), *modes = PyTuple_GET_ITEM(shortcut, MODES);
    if (!equals(PyObject_Call(guard, operands, NULL), Py_True)) return 0;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(modes); k++) {
        PyObject *mode = PyTuple_GET_ITEM(modes, k);
        if (!equals(PyObject_CallNoArgs(PyTuple_GET_ITEM(mode, 0)), PyTuple_GET_ITEM(mode, 1)))
            return 0;
    }
    /* torch's own functions and `launch` look after themselves. */
    if (PyCFunction_Check(PyTuple_GET_ITEM(shortcut, SHORTCUT_PLAN))) return 1;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(operands); k++)
        if (!address_of(PyTuple_GET_ITEM(operands, k))) return 0;
    return 1;
}

/* A call that cannot be examined is only a miss, so every other error is dropped. */
static int is_interrupted(void) {
    if (!PyErr_Occurred()) return 0;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return 1;
    PyErr_Clear();
    return 0;
}

/* A guard reads a tensor's strides unasked. A nested tensor has none, and the process would abort. */
static int can_be_guarded(PyObject *operands) {
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(operands); k++) {
        PyObject *x = PyTuple_GET_ITEM(operands, k), *type = (PyObject *)Py_TYPE(x);
        if (type != tensor_type && type != parameter_type) return 0;
        PyObject *answer = Py_TYPE(is_nested)->tp_descr_get(is_nested, x, type);
        int is_dense = answer == Py_False;
        Py_XDECREF(answer);
        if (!is_dense) return 0;
    }
    return PyTuple_GET_SIZE(operands) > 0;
}

/* The plan, or None. `shortcuts` maps the first operand's element count to a tuple of them. */
static PyObject *find(PyObject *shortcuts, PyObject *operands) {
    if (!can_be_guarded(operands)) return is_interrupted() ? NULL : Py_NewRef(Py_None);
    PyObject *first = PyTuple_GET_ITEM(operands, 0), *plan = Py_None;
    PyObject *count = PyObject_Vectorcall(numel, &first, 1, NULL);
    PyObject *bucket = count ? PyDict_GetItemWithError(shortcuts, count) : NULL;
    Py_XINCREF(bucket); /* A function mode can run Python, which can empty the table. */
    for (Py_ssize_t k = 0; bucket && plan == Py_None && k < PyTuple_GET_SIZE(bucket); k++) {
        if (fits(PyTuple_GET_ITEM(bucket, k), operands))
            plan = PyTuple_GET_ITEM(PyTuple_GET_ITEM(bucket, k), SHORTCUT_PLAN);
        else if (is_interrupted()) break;
    }
    Py_INCREF(plan);
    Py_XDECREF(bucket);
    Py_XDECREF(count);
    if (is_interrupted()) Py_CLEAR(plan);
    return plan;
}

static PyObject *find_plan(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count == 2 && PyDict_Check(given[0]) && PyTuple_Check(given[1]))
        return find(given[0], given[1]);
    return PyErr_Format(PyExc_TypeError, "find takes a dict and a tuple");
}

/* Dynamo must get to see `__call__`, even from a frame that it has skipped. torch 2.7's own
   get_eval_frame_callback cannot be asked: each call loses a reference. */
static int frames_are_watched(void) {
    PyInterpreterState *python = PyInterpreterState_Get();
    return _PyInterpreterState_GetEvalFrameFunc(python) != _PyEval_EvalFrameDefault;
}

static PyObject *call_op(PyObject *op, PyObject *operands, PyObject *keywords) {
    PyObject *target = Py_NewRef(Py_None);
    if ((!keywords || !PyDict_GET_SIZE(keywords)) && !frames_are_watched()) {
        PyObject *shortcuts = PyObject_GetAttr(op, shortcuts_name);
        Py_SETREF(target, shortcuts ? find(shortcuts, operands) : NULL);
        Py_XDECREF(shortcuts);
    }
    if (target == Py_None) Py_SETREF(target, PyObject_GetAttr(op, call_name));
    PyObject *result = target ? PyObject_Call(target, operands, keywords) : NULL;
    Py_XDECREF(target);
    return result;
}

/* Only the slot changes. Dynamo reads `__call__` from the class, and still finds Python there. */
static PyObject *intercept(PyObject *module, PyObject *class) {
    if (!PyType_Check(class)) return PyErr_Format(PyExc_TypeError, "intercept takes a class");
    ((PyTypeObject *)class)->tp_call = call_op;
    Py_RETURN_NONE;
}

/* As in the CPU backend's driver.h. */
typedef union { void *pointer; double number; } slot;
typedef int kernel(const char *plan, const slot *slots);
enum { OUTPUTS, KERNEL, PLAN, TABLES, LAUNCH_FIELDS };

static int fill(slot *slots, PyObject *const *operands, Py_ssize_t count) {
    for (Py_ssize_t k = 0; k < count && !PyErr_Occurred(); k++) {
        PyObject *x = operands[k];
        if (PyFloat_CheckExact(x) || PyLong_CheckExact(x)) slots[k].number = PyFloat_AsDouble(x);
        else slots[k].pointer = address_of(x);
    }
    return !PyErr_Occurred();
}

static PyObject *new_outputs(PyObject *forms) {
    PyObject *outputs = PyTuple_New(PyTuple_GET_SIZE(forms));
    for (Py_ssize_t k = 0; outputs && k < PyTuple_GET_SIZE(forms); k++) {
        PyObject *output = PyObject_Call(allocate, PyTuple_GET_ITEM(forms, k), NULL);
        if (output) PyTuple_SET_ITEM(outputs, k, output);
        else Py_CLEAR(outputs);
    }
    return outputs;
}

static PyObject *launch(PyObject *fields, PyObject *const *operands, Py_ssize_t count) {
    PyObject *tables = PyTuple_GET_ITEM(fields, TABLES), *result = NULL;
    PyObject *outputs = new_outputs(PyTuple_GET_ITEM(fields, OUTPUTS));
    if (!outputs) return NULL;
    Py_ssize_t made = PyTuple_GET_SIZE(outputs);
    slot slots[made + count + PyTuple_GET_SIZE(tables)];
    if (fill(slots, PySequence_Fast_ITEMS(outputs), made) && fill(slots + made, operands, count) &&
        fill(slots + made + count, PySequence_Fast_ITEMS(tables), PyTuple_GET_SIZE(tables))) {
        kernel *run = PyLong_AsVoidPtr(PyTuple_GET_ITEM(fields, KERNEL));
        const char *plan = PyBytes_AS_STRING(PyTuple_GET_ITEM(fields, PLAN));
        int lacks_memory;
        Py_BEGIN_ALLOW_THREADS
        lacks_memory = run(plan, slots);
        Py_END_ALLOW_THREADS
        if (lacks_memory) PyErr_NoMemory();
        else result = Py_NewRef(made == 1 ? PyTuple_GET_ITEM(outputs, 0) : outputs);
    }
    Py_DECREF(outputs);
    return result;
}

/* Takes (each output's arguments of `allocate`, the kernel's address, its packed plan, its
   tables), and gives a function of the operands that returns a new output, or a tuple of them. */
static PyObject *launcher(PyObject *module, PyObject *fields) {
    static PyMethodDef method = {"launch", (PyCFunction)launch, METH_FASTCALL};
    PyObject *field[LAUNCH_FIELDS];
    if (!PyArg_ParseTuple(fields, "O!O!O!O!", &PyTuple_Type, &field[OUTPUTS], &PyLong_Type,
                          &field[KERNEL], &PyBytes_Type, &field[PLAN], &PyTuple_Type,
                          &field[TABLES]))
        return NULL;
    return PyCFunction_New(&method, fields);
}

PyMODINIT_FUNC PyInit_warm_path(void) {
    static PyMethodDef methods[] = {
        {"configure", configure, METH_VARARGS},
        {"find", (PyCFunction)find_plan, METH_FASTCALL},
        {"intercept", intercept, METH_O},
        {"launcher", launcher, METH_VARARGS},
        {NULL},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "warm_path", .m_methods = methods};
    call_name = PyUnicode_InternFromString("__call__");
    shortcuts_name = PyUnicode_InternFromString("_shortcuts");
    return PyErr_Occurred() ? NULL : PyModuleDef_Init(&definition);
}
