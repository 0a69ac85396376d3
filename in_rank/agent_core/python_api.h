#pragma once

// The part of CPython's C API that the agent uses. It is declared here, and has no struct of
// Python's but PyMethodDef, so that one library serves every version without its headers.

#include <sys/types.h>

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;
typedef struct PyInterpreterState PyInterpreterState;

typedef struct {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* arguments, PyObject* keywords);
  int flags;
  const char* doc;
} PyMethodDef;
enum { kTakesTupleAndKeywords = 3 };

extern PyObject _Py_NoneStruct;
#define Py_None (&_Py_NoneStruct)

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);  // takes NULL too
PyObject* Py_BuildValue(const char* format, ...);
int _PyArg_ParseTuple_SizeT(PyObject*, const char* format, ...);
PyObject* PyObject_Call(PyObject*, PyObject* arguments, PyObject* keywords);
PyObject* PyObject_CallFunction(PyObject*, const char* format, ...);
PyObject* PyObject_CallMethod(PyObject*, const char* name, const char* format, ...);
PyObject* PyObject_GetAttrString(PyObject*, const char* name);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module_name);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
const char* PyUnicode_AsUTF8(PyObject*);
PyObject* PyBool_FromLong(long);
PyObject* PyLong_FromLong(long);
long PyLong_AsLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
ssize_t PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
PyObject* PyTuple_GetSlice(PyObject*, ssize_t from, ssize_t to);
PyObject* PyList_New(ssize_t);
ssize_t PyList_Size(PyObject*);
PyObject* PyList_GetItem(PyObject*, ssize_t);
int PyList_Append(PyObject*, PyObject*);
PyObject* PyDict_New(void);
PyObject* PyDict_GetItem(PyObject*, PyObject* key);
int PyDict_SetItem(PyObject*, PyObject* key, PyObject* value);
int PyDict_SetItemString(PyObject*, const char* key, PyObject* value);
PyObject* PyModule_GetDict(PyObject*);
PyObject* PyImport_ImportModule(const char*);
PyObject* PyImport_GetModuleDict(void);
PyObject* PySys_GetObject(const char*);
int PySys_AddAuditHook(int (*hook)(const char* event, PyObject* arguments, void*), void*);
extern PyObject* PyExc_RuntimeError;
void PyErr_SetNone(PyObject* type);
void PyErr_Clear(void);
void PyErr_GetExcInfo(PyObject** type, PyObject** value, PyObject** traceback);
PyObject* PyEval_GetFrame(void);
PyObject* PyEval_GetGlobals(void);

int Py_IsInitialized(void);
int Py_AddPendingCall(int (*function)(void*), void*);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
PyThreadState* PyThreadState_Get(void);
PyThreadState* PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState*);
PyInterpreterState* PyInterpreterState_Main(void);
__attribute__((weak)) PyInterpreterState* PyInterpreterState_Get(void);  // from 3.9
__attribute__((weak)) void PyThreadState_EnterTracing(PyThreadState*);   // from 3.11
__attribute__((weak)) void PyThreadState_LeaveTracing(PyThreadState*);

#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define NONE() Py_BuildValue("")

// Declares or defines a function that Python can call.
#define PYTHON_FUNCTION(name)                                                                    \
  PyObject* name(__attribute__((unused)) PyObject* self, __attribute__((unused)) PyObject* args, \
                 __attribute__((unused)) PyObject* keywords)
