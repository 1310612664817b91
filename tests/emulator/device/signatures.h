// How to call a kernel, given its address and those of its arguments.
#pragma once

#include <stddef.h>

#include <utility>

namespace emulator {

struct Signature {
  void (*call)(const void* kernel, void** arguments);
  size_t argument_bytes;
};

void register_kernel(const void* kernel, Signature signature);

template <class... Parameters, size_t... kIndex>
Signature signature_of(std::index_sequence<kIndex...>) {
  size_t bytes = 0;
  ((bytes += -bytes % alignof(Parameters) + sizeof(Parameters)), ...);
  const auto call = [](const void* kernel, void** arguments) {
    reinterpret_cast<void (*)(Parameters...)>(kernel)(
        *static_cast<Parameters*>(arguments[kIndex])...);
  };
  return {call, bytes};
}

template <class Address, class... Parameters>
Address registered(void (*kernel)(Parameters...)) {
  const auto address = reinterpret_cast<Address>(kernel);
  register_kernel(address, signature_of<Parameters...>(std::index_sequence_for<Parameters...>()));
  return address;
}

}  // namespace emulator
