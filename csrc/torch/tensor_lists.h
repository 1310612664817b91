// Checks the arguments of a multi-tensor operator, and turns its lists into ApexTensorLists.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "apex/multi_tensor.h"

namespace apex {

// The elements of a slot pair up by index. Where memory order would pair them otherwise, or a
// tensor has gaps, the kernel works on a copy, and write_back() returns what it wrote.
class TensorLists {
 public:
  // `written` has a bit for each list that the operator writes. `otherwise` is the device of
  // lists that are empty.
  TensorLists(const char* op, std::initializer_list<at::TensorList> lists, unsigned written,
              at::Device otherwise = at::kCPU);

  at::Device device() const { return device_; }
  const ApexTensorLists* get() const { return &view_; }
  void write_back() const;

  // The address of a one-element argument, which must be of type T and on the lists' device.
  template <class T>
  T* scalar(const at::Tensor& tensor, const char* name) const {
    return static_cast<T*>(scalar(tensor, name, c10::CppTypeToScalarType<T>::value));
  }

 private:
  using Lists = at::ArrayRef<at::TensorList>;

  void* scalar(const at::Tensor& tensor, const char* name, at::ScalarType type) const;
  void check_slot(Lists lists, size_t slot) const;
  void add_slot(Lists lists, size_t slot, unsigned written);

  struct Copy {
    at::Tensor original, copy;
    bool written;
  };

  const char* op_;
  at::Device device_;
  std::vector<int64_t> sizes_;
  std::vector<ApexArray> arrays_;
  std::vector<Copy> copies_;
  ApexTensorLists view_{};
};

}  // namespace apex
