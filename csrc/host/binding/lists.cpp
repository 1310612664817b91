// Lists of tensors. PyTorch takes longer to tell Python about a tensor than a GPU takes to update a
// small one. Nothing is kept between calls, so a tensor that is replaced is always seen.
#include <new>

#include "binding.h"

namespace apex::binding {
namespace {

constexpr ptrdiff_t kAhead = 8;

// Whether the dispatcher would pass this argument on, and nothing else would learn of it.
bool is_plain(PyObject* object) {
  return handle_of(object) || object == kNone || object->type == &PyFloat_Type ||
         object->type == &PyLong_Type || object->type == kTrue->type;
}

bool is_strided(PyObject* tensor) {
  static PyObject* const kLayout = PyUnicode_InternFromString("layout");
  if (!torch.layout) return Owned(PyObject_GetAttr(tensor, kLayout)).get() == torch.strided;
  int32_t layout;
  return !torch.layout(handle_of(tensor), &layout) && layout == torch.strided_layout;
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
  const Items lists(arguments[0]);
  const int64_t device = integer(arguments[1]);
  auto* sizes = static_cast<int64_t*>(PyLong_AsVoidPtr(arguments[2]));
  auto* arrays = static_cast<ApexArray*>(PyLong_AsVoidPtr(arguments[3]));
  const ptrdiff_t count = lists.size(), slots = PyTuple_Size(lists[0]);
  const std::unique_ptr<PyObject*[]> objects(new (std::nothrow) PyObject*[slots * count]);
  if (!objects) return declined();
  for (ptrdiff_t list = 0; list < count; ++list) {
    PyObject* each = lists[list];
    for (ptrdiff_t slot = 0; slot < slots; ++slot) {
      objects[slot * count + list] = PyTuple_GetItem(each, slot);
    }
  }
  const auto object = [&](ptrdiff_t list, ptrdiff_t slot) { return objects[slot * count + list]; };
  const auto read_slot = [&](ptrdiff_t slot) {
    Tensor first, other;
    for (ptrdiff_t list = 0; list < count; ++list) {
      if (slot + kAhead < slots) prefetch(object(list, slot + kAhead));
      if (slot + kAhead / 2 < slots) prefetch_storage(object(list, slot + kAhead / 2));
      Tensor& tensor = list == 0 ? first : other;
      if (!tensor.read(object(list, slot)) || tensor.device != device ||
          !(list == 0 ? tensor.is_dense() : tensor.has_order_of(first))) {
        return false;
      }
      arrays[slot * count + list] = tensor.array;
    }
    sizes[slot] = first.count;
    return true;
  };

  Owned unread(PyList_New(0));
  for (ptrdiff_t slot = 0; unread && slot < slots; ++slot) {
    if (read_slot(slot)) continue;
    const Owned index(PyLong_FromLongLong(slot));
    if (!index || PyList_Append(unread.get(), index.get())) return nullptr;
  }
  return unread.release();
}

PyObject* gradients(PyObject* const* arguments) {
  static PyObject* const kGrad = PyUnicode_InternFromString("grad");
  if (!is_unwatched()) return declined();
  // Reading an attribute may run Python, which may change a list.
  const Owned kept(PySequence_Tuple(arguments[0]));
  if (!kept) return nullptr;
  const Items params(kept.get());
  const Owned grads(PyList_New(params.size()));
  if (!grads) return nullptr;
  // The loops are short, so that the cache misses of several parameters overlap.
  for (ptrdiff_t i = 0; i < params.size(); ++i) {
    if (i + kAhead < params.size()) prefetch(params[i + kAhead]);
    PyObject* grad = handle_of(params[i]) ? PyObject_GetAttr(params[i], kGrad) : nullptr;
    if (!grad) return declined();
    PyList_SetItem(grads.get(), i, grad);
  }

  const Items found(grads.get());
  ptrdiff_t present = 0;
  int32_t device = kCpu;
  bool has_double = false;
  for (ptrdiff_t i = 0; i < found.size(); ++i) {
    if (found[i] == kNone) continue;
    Tensor grad;
    if (!grad.read_kind(found[i]) || (present++ && grad.device != device) ||
        !is_strided(found[i])) {
      return declined();
    }
    device = grad.device;
    has_double |= grad.array.dtype == APEX_F64;
  }
  return Py_BuildValue("Oni", grads.get(), present, has_double);
}

}  // namespace apex::binding
