#include <algorithm>
#include <iterator>

#include "binding.h"

namespace apex::binding {

bool Tensor::read_kind(Handle handle) {
  int32_t dtype, type;
  if (!handle || torch.dtype(handle, &dtype) || torch.device_type(handle, &type)) return false;
  array.dtype = std::find(torch.dtypes, std::end(torch.dtypes), dtype) - torch.dtypes;
  device = kCpu;
  return array.dtype <= APEX_F64 &&
         (type == torch.cpu || (type == torch.gpu && !torch.device_index(handle, &device)));
}

bool Tensor::read(Handle handle) {
  // A getter fails for a tensor that has no memory or strides, such as a sparse one.
  if (!read_kind(handle) || torch.is_neg(handle) || torch.data_ptr(handle, &array.data) ||
      torch.dim(handle, &dim) || torch.sizes(handle, &sizes) || torch.strides(handle, &strides)) {
    return false;
  }
  count = 1, contiguous = true;
  for (int64_t axis = dim; axis-- > 0; count *= sizes[axis]) {
    contiguous &= sizes[axis] == 1 || strides[axis] == count;
  }
  contiguous |= count == 0;
  return array.data || count == 0;
}

bool Tensor::is_dense() const {
  for (int64_t covered = 1; !contiguous && covered < count;) {
    int64_t axis = 0;
    while (axis < dim && (sizes[axis] == 1 || strides[axis] != covered)) ++axis;
    if (axis == dim) return false;
    covered *= sizes[axis];
  }
  return true;
}

bool Tensor::has_order_of(const Tensor& other) const {
  if (other.contiguous) return contiguous && count == other.count;
  if (dim != other.dim) return false;
  for (int64_t axis = 0; axis < dim; ++axis) {
    if (sizes[axis] != other.sizes[axis]) return false;
    if (sizes[axis] > 1 && strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

}  // namespace apex::binding
