// The part of Python's stable ABI that the binding uses. Declaring it here lets the binding compile
// where Python's headers are not installed. The interpreter that loads it has the symbols.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#pragma GCC visibility push(default)
extern "C" {

struct PyObject {
  ptrdiff_t references;
  PyObject* type;
};

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ptrdiff_t count);
  int flags = 0x80;  // METH_FASTCALL
  const char* documentation = nullptr;
};

extern PyObject PyDict_Type, PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type;
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* Py_BuildValue(const char* format, ...);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyDict_GetItem(PyObject*, PyObject* key);
PyObject* PyDict_GetItemString(PyObject*, const char*);
int PyDict_Next(PyObject*, ptrdiff_t* position, PyObject** key, PyObject** value);
PyObject* PyErr_Occurred();
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
double PyFloat_AsDouble(PyObject*);
int PyList_Append(PyObject*, PyObject*);
PyObject* PyList_GetItem(PyObject*, ptrdiff_t);
PyObject* PyList_New(ptrdiff_t);
int PyList_SetItem(PyObject*, ptrdiff_t, PyObject*);
ptrdiff_t PyList_Size(PyObject*);
long long PyLong_AsLongLongAndOverflow(PyObject*, int* overflow);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PySequence_Tuple(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ptrdiff_t);
ptrdiff_t PyTuple_Size(PyObject*);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyUnicode_InternFromString(const char*);
}
#pragma GCC visibility pop

namespace apex::binding {

inline PyObject *const kNone = &_Py_NoneStruct, *const kTrue = &_Py_TrueStruct;

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};

// Null stands for a raised exception.
using Owned = std::unique_ptr<PyObject, Release>;

inline PyObject* referenced(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// What a function returns for a call that it leaves to the base path.
inline PyObject* declined() { return PyErr_Occurred() ? nullptr : referenced(kNone); }

template <class... Arguments>
Owned call(PyObject* function, Arguments... arguments) {
  return Owned(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

// -1 for anything but an int that fits.
inline int64_t integer(PyObject* object) {
  int overflow;
  return object && object->type == &PyLong_Type ? PyLong_AsLongLongAndOverflow(object, &overflow)
                                                : -1;
}

// The items of a list or tuple, borrowed. Any other object has a size of -1.
class Items {
 public:
  explicit Items(PyObject* sequence)
      : sequence_(sequence), is_list_(sequence->type == &PyList_Type) {
    size_ = is_list_                                          ? PyList_Size(sequence)
            : PyType_IsSubtype(sequence->type, &PyTuple_Type) ? PyTuple_Size(sequence)
                                                              : -1;
  }

  ptrdiff_t size() const { return size_; }

  PyObject* operator[](ptrdiff_t index) const {
    return is_list_ ? PyList_GetItem(sequence_, index) : PyTuple_GetItem(sequence_, index);
  }

 private:
  PyObject* sequence_;
  bool is_list_;
  ptrdiff_t size_;
};

}  // namespace apex::binding
