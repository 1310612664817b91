// libapex-cpu has the entry points of libapex that also run on the CPU, under the same names. They
// return when the work is done, and need no workspace.
//
// It has no threads of its own, since a second pool would compete with PyTorch's, whose threads
// spin for a while after their work. In its ApexQueue, `device` is the number of threads, and
// `stream` is the GOMP_parallel of the OpenMP runtime that the process has loaded, or null.
#pragma once

#include <functional>

#include "apex/abi.h"

namespace apex::cpu {

class Threads {
 public:
  explicit Threads(ApexQueue queue) : queue_(queue) {}

  // Calls work(first, last) for ranges that cover [0, count), each at least `grain` long.
  void for_ranges(int64_t count, int64_t grain,
                  const std::function<void(int64_t, int64_t)>& work) const;

  // Calls visit(i) for each i below `count`. Each call handles about `elements`.
  template <class Visit>
  void for_each(int64_t count, int64_t elements, Visit visit) const {
    for_ranges(count, 1 + 16384 / (elements + 1), [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) visit(i);
    });
  }

 private:
  ApexQueue queue_;
};

// Runs the body of an entry point, and returns its status.
int32_t entry_point(const std::function<void()>& body);

// Calls body(A()), where A is the element of an fp32 or fp64 array.
template <class Body>
int32_t entry_point(ApexArray array, Body body) {
  return entry_point([&] { array.dtype == APEX_F64 ? body(double()) : body(float()); });
}

}  // namespace apex::cpu
