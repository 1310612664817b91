// The fast path: what takes too long in Python, for plain tensors. A function here returns None
// for any call that is out of the ordinary, and the base path then makes that call or its error.
//
// It knows PyTorch only by what apex/_fast.py has found at run time.
#pragma once

#include "apex/abi.h"
#include "python.h"

namespace apex::binding {

// The shim's AtenTensorHandle, which is the address of an at::Tensor.
using Handle = void* const*;

struct Torch {
  template <class T>
  using Getter = int32_t (*)(Handle, T*);

  // PyTorch's stable C shim, and its numbers for the dtypes of the ABI and for the devices.
  Getter<void*> data_ptr;
  Getter<int64_t> dim;
  Getter<int64_t*> sizes, strides;
  Getter<int32_t> dtype, device_type, device_index;
  int32_t (*empty_strided)(int64_t dim, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                           int32_t device_type, int32_t device_index, Handle* result);
  int32_t (*delete_handle)(Handle);
  int32_t dtypes[4], cpu, gpu;
  // The shim does not tell a view whose values are the negatives of its memory.
  bool (*is_neg)(Handle);
  // Nor does it give a gradient. This is TensorImpl::grad.
  Handle (*grad)(void* impl);
  // Nor a tensor's Python object. This is THPVariable_Wrap.
  PyObject* (*wrap)(Handle);
  // In words from their starts: where a Tensor object keeps its at::Tensor, and a TensorImpl its
  // number of elements. The two words after that hold its dtype, device, flags and dispatch keys.
  int64_t slot, count_at;
  void* parallel;

  PyObject *tensor_type, *parameter_type, *gradients_type, *strided, *watchers;
  PyObject *entry_point, *thread_count, *current_gpu, *stream;
};

extern Torch torch;

// Devices are numbered as by Tensor.get_device().
constexpr int32_t kCpu = -1;

// Null unless the object is exactly a Tensor or a Parameter.
inline Handle handle_of(PyObject* object) {
  const bool plain = object->type == torch.tensor_type || object->type == torch.parameter_type;
  return plain ? reinterpret_cast<Handle>(object) + torch.slot : nullptr;
}

// A plain, floating tensor on the CPU or a GPU. The readers return false for any other, or null.
struct Tensor {
  ApexArray array;
  int32_t device;
  int64_t dim, count, *sizes, *strides;
  bool contiguous;

  // Only the dtype and the device.
  bool read_kind(Handle handle);
  bool read(Handle handle);

  // Whether the elements fill their memory, in any order.
  bool is_dense() const;
  // Whether the same offset means the same index in both.
  bool has_order_of(const Tensor& other) const;
};

// Whether no mode, tracer, transform or profiler would miss a call that goes round the dispatcher.
bool is_unwatched();

// The functions for Python. apex/_fast.py describes them.
PyObject* is_direct(PyObject* const* arguments);
PyObject* read_lists(PyObject* const* arguments);
PyObject* gradients(PyObject* const* arguments);
PyObject* states(PyObject* const* arguments);
PyObject* norm_forward(PyObject* const* arguments);
PyObject* norm_backward(PyObject* const* arguments);

}  // namespace apex::binding
