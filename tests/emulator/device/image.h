// What the library's own file says about its kernels.
#pragma once

#include <stddef.h>

#include <map>
#include <string>
#include <vector>

namespace emulator {

struct Kernel {
  std::string name;  // with its template arguments and parameters
  int most_threads;
};

// A __shared__ variable. The offset counts from the dynamic shared memory.
struct Variable {
  ptrdiff_t offset;
  size_t bytes;
};

struct Image {
  std::map<const void*, Kernel> kernels;
  std::vector<Variable> variables;
};

const Image& image();

}  // namespace emulator
