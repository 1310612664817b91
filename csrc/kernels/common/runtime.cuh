// The host side of an entry point: choosing the device, launching, and reporting failure.
#pragma once

#include <exception>
#include <string>

#include "apex/abi.h"
#include "platform/platform.cuh"

namespace apex {

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

using Status = APEX_RUNTIME(Error_t);

// The cause of a failure and its remedy. Each toolkit has its own, in platform/.
std::string describe_failure(Status status, int device);

// Each `cluster` blocks that are neighbours in x run together. `shared_bytes` is the size of a
// block's dynamic_shared().
struct Grid {
  dim3 blocks;
  int cluster, shared_bytes;

  template <class Blocks>
  Grid(Blocks blocks, int cluster = 1, int shared_bytes = 0)
      : blocks(blocks), cluster(cluster), shared_bytes(shared_bytes) {}
};

// The device and stream of one call. Its methods throw a message fit for the user.
class Gpu {
 public:
  explicit Gpu(ApexQueue queue);

  int multiprocessors() const;
  int wave() const;
  // The most that a Grid may ask for.
  int most_shared_bytes() const;

  // How many blocks of this size the whole device runs at once: none, if it has no room for such a
  // cluster.
  template <class... Parameters>
  int resident_blocks(void (*kernel)(Parameters...), dim3 block, int cluster = 1,
                      int shared_bytes = 0) const {
    return resident_blocks(reinterpret_cast<const void*>(kernel),
                           Grid(cluster, cluster, shared_bytes), block);
  }

  template <class... Parameters>
  bool runs_in_clusters(void (*kernel)(Parameters...)) const {
    return runs_in_clusters(reinterpret_cast<const void*>(kernel));
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, dim3 block,
              const std::common_type_t<Parameters>&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch(reinterpret_cast<const void*>(kernel), grid, block, const_cast<void**>(pointers));
  }

 private:
  int resident_blocks(const void* kernel, const Grid& grid, dim3 block) const;
  void launch(const void* kernel, const Grid& grid, dim3 block, void** arguments) const;
  bool runs_in_clusters(const void* kernel) const;
  int resident_in_clusters(const void* kernel, const Grid& grid, dim3 block) const;
  void allow_shared(const void* kernel, const Grid& grid) const;
  void launch_clusters(const void* kernel, const Grid& grid, dim3 block, void** arguments) const;
  int attribute(Attribute which) const;
  void check(Status status) const;

  ApexQueue queue_;
};

// Keeps the message for apex_last_error(), and returns the status of a failure.
int32_t fail(const char* message);

template <class Body>
int32_t entry_point(ApexQueue queue, Body body) {
  try {
    body(Gpu(queue));
    return 0;
  } catch (const std::exception& error) {
    return fail(error.what());
  }
}

// Whether the workspace is large enough. If not, it now states the need.
inline bool reserve(ApexWorkspace* workspace, int64_t bytes) {
  if (workspace->bytes >= bytes) return true;
  workspace->bytes = bytes;
  return false;
}

}  // namespace apex
