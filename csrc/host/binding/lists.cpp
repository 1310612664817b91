// Lists of tensors. PyTorch takes longer to tell Python about a tensor than a GPU takes to update a
// small one. Nothing is kept between calls, so a tensor that is replaced is always seen.
#include <algorithm>
#include <new>

#include "binding.h"

namespace apex::binding {
namespace {

const int64_t* words_of(Handle handle) { return static_cast<int64_t*>(*handle) + torch.count_at; }

// A list holds few kinds of tensor, so each is asked about once, and then known by its words.
template <class Value>
class Kinds {
 public:
  const Value* find(Handle handle) const {
    const int64_t* words = words_of(handle);
    for (int i = 0; i < std::min(added_, kMost); ++i) {
      if (kinds_[i].words[0] == words[1] && kinds_[i].words[1] == words[2]) return &kinds_[i].value;
    }
    return nullptr;
  }

  const Value* add(Handle handle, Value value) {
    const int64_t* words = words_of(handle);
    return &(kinds_[added_++ % kMost] = {{words[1], words[2]}, value}).value;
  }

 private:
  static constexpr int kMost = 32;
  struct {
    int64_t words[2];
    Value value;
  } kinds_[kMost];
  int added_ = 0;
};

// The handles of a call's tensors. Most of the time goes into cache misses, so each loop over them
// is short, and asks for what it will soon need.
class Handles {
 public:
  explicit Handles(ptrdiff_t count) : count_(count), handles_(new (std::nothrow) Handle[count]) {}

  explicit operator bool() const { return bool(handles_); }
  Handle& operator[](ptrdiff_t index) const { return handles_[index]; }

  // Replaces every `step`-th by its gradient's.
  void take_gradients(ptrdiff_t step) const {
    for (ptrdiff_t i = 0; i < count_; i += step) {
      if (const Handle soon = at(i + kAhead * step)) __builtin_prefetch(pointers_of(soon) + 3);
      if (const Handle soon = at(i + kAhead / 2 * step)) {
        __builtin_prefetch(pointers_of(soon)[3]);  // its AutogradMeta
        __builtin_prefetch(pointers_of(soon)[3] + 64);
      }
      if (handles_[i]) handles_[i] = torch.grad(*handles_[i]);
    }
  }

  void prefetch_words(ptrdiff_t index) const {
    if (const Handle soon = at(index + kAhead)) {
      __builtin_prefetch(words_of(soon) - 1);
      __builtin_prefetch(words_of(soon) + 2);
    }
  }

  void prefetch_storage(ptrdiff_t index) const {
    if (const Handle soon = at(index + kAhead)) __builtin_prefetch(pointers_of(soon) + 2);
    if (const Handle soon = at(index + kAhead / 2)) {
      __builtin_prefetch(pointers_of(soon)[2] + 16);
      __builtin_prefetch(pointers_of(soon)[2] + 80);
    }
  }

 private:
  static constexpr ptrdiff_t kAhead = 16;

  // What these point to only guides the prefetching.
  static char* const* pointers_of(Handle handle) { return static_cast<char**>(*handle); }
  Handle at(ptrdiff_t index) const { return index < count_ ? handles_[index] : nullptr; }

  ptrdiff_t count_;
  std::unique_ptr<Handle[]> handles_;
};

class SlotReader {
 public:
  SlotReader(ptrdiff_t lists, int32_t device) : lists_(lists), device_(device) {}

  bool read(const Handle* handles, int64_t& size, ApexArray* arrays) {
    return read_known(handles, size, arrays) || read_by_shim(handles, size, arrays);
  }

 private:
  bool read_known(const Handle* handles, int64_t& size, ApexArray* arrays) const {
    for (ptrdiff_t list = 0; list < lists_; ++list) {
      const Handle handle = handles[list];
      const int32_t* dtype = handle ? contiguous_.find(handle) : nullptr;
      if (!dtype || torch.data_ptr(handle, &arrays[list].data)) return false;
      if (list == 0) size = *words_of(handle);
      if (size != *words_of(handle) || (size && !arrays[list].data)) return false;
      arrays[list].dtype = *dtype;
      // The check at import, which has no GPU, cannot show that the words tell two of them apart.
      int32_t gpu = kCpu;
      if (device_ != kCpu && (torch.device_index(handle, &gpu) || gpu != device_)) return false;
    }
    return true;
  }

  bool read_by_shim(const Handle* handles, int64_t& size, ApexArray* arrays) {
    Tensor first, other;
    for (ptrdiff_t list = 0; list < lists_; ++list) {
      Tensor& tensor = list == 0 ? first : other;
      if (!tensor.read(handles[list]) || tensor.device != device_ ||
          !(list == 0 ? tensor.is_dense() : tensor.has_order_of(first))) {
        return false;
      }
      arrays[list] = tensor.array;
      if (tensor.contiguous && !contiguous_.find(handles[list])) {
        contiguous_.add(handles[list], tensor.array.dtype);
      }
    }
    size = first.count;
    return true;
  }

  ptrdiff_t lists_;
  int32_t device_;
  Kinds<int32_t> contiguous_;  // to their dtypes
};

// Whether the dispatcher would pass this argument on, and nothing else would learn of it.
bool is_plain(PyObject* object) {
  return handle_of(object) || object == kNone || object->type == &PyFloat_Type ||
         object->type == &PyLong_Type || object->type == kTrue->type ||
         object->type == torch.gradients_type;
}

struct Gradient {
  bool present, is_double;
  int32_t device;
};

// Asks Python. False unless the gradient is None, or plain and floating.
bool describe_gradient(PyObject* param, Gradient& result) {
  static PyObject* const kGrad = PyUnicode_InternFromString("grad");
  static PyObject* const kLayout = PyUnicode_InternFromString("layout");
  const Owned grad(PyObject_GetAttr(param, kGrad));
  if (!grad || !(result.present = grad.get() != kNone)) return bool(grad);
  Tensor tensor;
  if (!tensor.read_kind(handle_of(grad.get()))) return false;
  result = {true, tensor.array.dtype == APEX_F64, tensor.device};
  return Owned(PyObject_GetAttr(grad.get(), kLayout)).get() == torch.strided;
}

}  // namespace

PyObject* is_direct(PyObject* const* arguments) {
  if (!is_unwatched()) return declined();
  const Items given(arguments[0]);
  for (ptrdiff_t i = 0; i < given.size(); ++i) {
    const Items list(given[i]);
    if (list.size() < 0 && !is_plain(given[i])) return declined();
    for (ptrdiff_t k = 0; k < list.size(); ++k) {
      if (!is_plain(list[k])) return declined();
    }
  }
  return referenced(kTrue);
}

PyObject* read_lists(PyObject* const* arguments) {
  enum { kLists, kOfGradients, kDevice, kSizes, kArrays };
  const Items lists(arguments[kLists]);
  auto* sizes = static_cast<int64_t*>(PyLong_AsVoidPtr(arguments[kSizes]));
  auto* arrays = static_cast<ApexArray*>(PyLong_AsVoidPtr(arguments[kArrays]));
  const ptrdiff_t count = lists.size(), slots = PyTuple_Size(lists[0]);
  const Handles handles(slots * count);
  Owned unread(PyList_New(0));
  if (!handles || !unread) return declined();
  for (ptrdiff_t list = 0; list < count; ++list) {
    PyObject* each = lists[list];
    for (ptrdiff_t slot = 0; slot < slots; ++slot) {
      handles[slot * count + list] = handle_of(PyTuple_GetItem(each, slot));
    }
  }
  if (arguments[kOfGradients] == kTrue) handles.take_gradients(count);

  SlotReader reader(count, integer(arguments[kDevice]));
  for (ptrdiff_t slot = 0, first = 0; slot < slots; ++slot, first += count) {
    for (ptrdiff_t i = first; i < first + count; ++i) {
      handles.prefetch_words(i);
      handles.prefetch_storage(i);
    }
    if (reader.read(&handles[first], sizes[slot], arrays + first)) continue;
    const Owned index(PyLong_FromLongLong(slot));
    if (!index || PyList_Append(unread.get(), index.get())) return nullptr;
  }
  return unread.release();
}

PyObject* gradients(PyObject* const* arguments) {
  if (!is_unwatched()) return declined();
  // Reading an attribute may run Python, which may change a list.
  const Owned kept(PySequence_Tuple(arguments[0]));
  if (!kept) return nullptr;
  const Items params(kept.get());
  const Handles grads(params.size());
  const Owned owners(PyList_New(0));
  if (!grads || !owners) return declined();
  for (ptrdiff_t i = 0; i < params.size(); ++i) {
    if (!(grads[i] = handle_of(params[i]))) return declined();
  }
  grads.take_gradients(1);

  Kinds<Gradient> kinds;
  Gradient all{};
  for (ptrdiff_t i = 0; i < params.size(); ++i) {
    grads.prefetch_words(i);
    const Gradient* grad = kinds.find(grads[i]);
    if (!grad) {
      Gradient described{};
      if (!describe_gradient(params[i], described)) return declined();
      grad = kinds.add(grads[i], described);
    }
    if (!grad->present) continue;
    if (all.present && grad->device != all.device) return declined();
    all = {true, all.is_double || grad->is_double, grad->device};
    if (PyList_Append(owners.get(), params[i])) return nullptr;
  }
  return Py_BuildValue("Oi", owners.get(), all.is_double);
}

}  // namespace apex::binding
