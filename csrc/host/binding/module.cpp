#include "binding.h"

namespace apex::binding {

Torch torch;

bool is_unwatched() {
  const Items watchers(torch.watchers);
  for (ptrdiff_t i = 0; i < watchers.size(); ++i) {
    const Owned answer = call(watchers[i]);
    if (answer.get() != &_Py_FalseStruct && integer(answer.get()) != 0) return false;
  }
  return true;
}

namespace {

template <PyObject* (*kFunction)(PyObject* const*), ptrdiff_t kCount>
PyObject* with_arguments(PyObject*, PyObject* const* arguments, ptrdiff_t count) {
  return count == kCount ? kFunction(arguments) : declined();
}

PyMethodDef methods[] = {
    {"is_direct", with_arguments<is_direct, 1>},
    {"read_lists", with_arguments<read_lists, 5>},
    {"gradients", with_arguments<gradients, 1>},
    {"states", with_arguments<states, 4>},
    {"norm_forward", with_arguments<norm_forward, 8>},
    {"norm_backward", with_arguments<norm_backward, 11>},
};

// False if an entry is missing.
bool learn(PyObject* found) {
  bool whole = true;
  const auto item = [&](const char* name) {
    PyObject* value = PyDict_GetItemString(found, name);
    whole &= value != nullptr;
    return referenced(value);
  };
  const auto address = [&](const char* name, auto& pointer) {
    using Pointer = std::remove_reference_t<decltype(pointer)>;
    if (PyObject* value = item(name)) pointer = reinterpret_cast<Pointer>(PyLong_AsVoidPtr(value));
  };
  address("data_ptr", torch.data_ptr);
  address("dim", torch.dim);
  address("sizes", torch.sizes);
  address("strides", torch.strides);
  address("dtype", torch.dtype);
  address("device_type", torch.device_type);
  address("device_index", torch.device_index);
  address("empty_strided", torch.empty_strided);
  address("delete_handle", torch.delete_handle);
  address("wrap", torch.wrap);
  address("grad", torch.grad);
  address("is_neg", torch.is_neg);
  address("parallel", torch.parallel);
  torch.dtypes[APEX_F32] = integer(item("float32"));
  torch.dtypes[APEX_F16] = integer(item("float16"));
  torch.dtypes[APEX_BF16] = integer(item("bfloat16"));
  torch.dtypes[APEX_F64] = integer(item("float64"));
  torch.cpu = integer(item("cpu"));
  torch.gpu = integer(item("cuda"));
  torch.count_at = integer(item("count_at"));
  torch.slot = integer(item("slot"));
  torch.tensor_type = item("tensor_type");
  torch.parameter_type = item("parameter_type");
  torch.gradients_type = item("gradients_type");
  torch.strided = item("strided");
  torch.watchers = item("watchers");
  torch.entry_point = item("entry_point");
  torch.thread_count = item("thread_count");
  torch.current_gpu = item("current_gpu");
  torch.stream = item("stream");
  return whole && !PyErr_Occurred();
}

}  // namespace
}  // namespace apex::binding

// Takes a dict with the fields of Torch, and returns a list of the functions, or None. It is called
// through ctypes, with the GIL held.
APEX_API PyObject* apex_binding(PyObject* found) {
  using namespace apex::binding;
  if (!learn(found)) return declined();
  Owned functions(PyList_New(0));
  for (PyMethodDef& method : methods) {
    const Owned function(functions ? PyCFunction_NewEx(&method, nullptr, nullptr) : nullptr);
    if (!function || PyList_Append(functions.get(), function.get())) return nullptr;
  }
  return functions.release();
}
