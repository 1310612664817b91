#pragma once

#include <torch/library.h>

namespace apex {

// Defines an operator that autograd does not see. One function serves every device: on meta
// tensors, which stand in for real ones while PyTorch traces, it must only allocate its results.
template <auto kFunction>
void define_operator(torch::Library& library, const std::string& name, const char* signature) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kFunction));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace apex
