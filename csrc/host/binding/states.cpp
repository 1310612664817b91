// Looks up an optimizer's state for a list of parameters.
#include "binding.h"

namespace apex::binding {

PyObject* states(PyObject* const* arguments) {
  enum { kParams, kStates, kKeys, kPosition };
  const Items params(arguments[kParams]), keys(arguments[kKeys]);
  ptrdiff_t position = integer(arguments[kPosition]);
  const Owned found(PyList_New(params.size())), columns(PyList_New(0));
  if (!found || !columns) return nullptr;
  for (ptrdiff_t i = 0; i < params.size(); ++i) {
    // Hashing a tensor runs Python code, and the states are mostly in the parameters' order.
    ptrdiff_t next = position;
    PyObject *owner, *state;
    if (PyDict_Next(arguments[kStates], &next, &owner, &state) && owner == params[i]) {
      position = next;
    } else {
      state = PyDict_GetItem(arguments[kStates], params[i]);
    }
    if (!state || state->type != &PyDict_Type) return declined();
    PyList_SetItem(found.get(), i, referenced(state));
  }

  const Items each(found.get());
  for (ptrdiff_t k = 0; k < keys.size(); ++k) {
    const Owned column(PyList_New(each.size()));
    if (!column || PyList_Append(columns.get(), column.get())) return nullptr;
    for (ptrdiff_t i = 0; i < each.size(); ++i) {
      PyObject* value = PyDict_GetItem(each[i], keys[k]);
      if (!value) return declined();
      PyList_SetItem(column.get(), i, referenced(value));
    }
  }
  return Py_BuildValue("OOn", found.get(), columns.get(), position);
}

}  // namespace apex::binding
