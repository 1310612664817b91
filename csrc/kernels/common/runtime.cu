#include "common/runtime.cuh"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#ifdef __HIPCC__
#include "platform/hip_clusters.cuh"
#else
#include "platform/cuda_clusters.cuh"
#endif

namespace apex {
namespace {

thread_local std::string last_error;

// Every GPU gives a block the first without being asked. A kernel that has dynamic shared memory
// declares at most the second beside it.
constexpr int kPlainShared = 48 * 1024, kDeclaredShared = 4 * 1024;

// A library with code for older GPUs alone keeps to the least that such a GPU has, so that a newer
// one takes the paths that they take.
constexpr int shared_of_newest_code() {
#ifdef __CUDA_ARCH_LIST__
  constexpr int kNewest = std::max({__CUDA_ARCH_LIST__});
  if (kNewest < 700) return kPlainShared;
  if (kNewest < 800) return 64 * 1024;
  if (kNewest < 900) return 99 * 1024;
#endif
  return INT32_MAX;
}

}  // namespace

Gpu::Gpu(ApexQueue queue) : queue_(queue) { check(APEX_RUNTIME(SetDevice)(queue.device)); }

int Gpu::multiprocessors() const { return attribute(kMultiprocessors); }

int Gpu::wave() const { return attribute(kWaveWidth); }

int Gpu::most_shared_bytes() const {
  return std::clamp(attribute(kMostShared), kPlainShared, shared_of_newest_code()) -
         kDeclaredShared;
}

int Gpu::resident_blocks(const void* kernel, const Grid& grid, dim3 block) const {
  // Asking takes as long as a launch.
  thread_local std::map<std::tuple<int, const void*, int, int, int>, int> answers;
  const int threads = block.x * block.y;
  int& blocks = answers[{queue_.device, kernel, threads, grid.cluster, grid.shared_bytes}];
  if (blocks) return blocks;
  allow_shared(kernel, grid);
  if (grid.cluster > 1) return blocks = resident_in_clusters(kernel, grid, block);
  int each = 0;
  check(APEX_RUNTIME(OccupancyMaxActiveBlocksPerMultiprocessor)(&each, kernel, threads,
                                                                grid.shared_bytes));
  return blocks = std::max(each, 1) * multiprocessors();
}

void Gpu::launch(const void* kernel, const Grid& grid, dim3 block, void** arguments) const {
  allow_shared(kernel, grid);
  if (grid.cluster > 1) return launch_clusters(kernel, grid, block, arguments);
  check(APEX_RUNTIME(LaunchKernel)(kernel, grid.blocks, block, arguments, grid.shared_bytes,
                                   APEX_RUNTIME(Stream_t)(queue_.stream)));
}

void Gpu::allow_shared(const void* kernel, const Grid& grid) const {
  if (grid.shared_bytes <= kPlainShared - kDeclaredShared) return;
  check(APEX_RUNTIME(FuncSetAttribute)(
      kernel, APEX_RUNTIME(FuncAttributeMaxDynamicSharedMemorySize), most_shared_bytes()));
}

int Gpu::attribute(Attribute which) const {
  thread_local std::map<std::pair<int, Attribute>, int> answers;
  int& value = answers[{queue_.device, which}];
  if (!value) check(APEX_RUNTIME(DeviceGetAttribute)(&value, which, queue_.device));
  return value;
}

void Gpu::check(Status status) const {
  if (status != APEX_RUNTIME(Success))
    throw std::runtime_error(describe_failure(status, queue_.device));
}

int32_t fail(const char* message) {
  last_error = message;
  return 1;
}

}  // namespace apex

int32_t apex_abi_version() { return APEX_ABI_VERSION; }

const char* apex_last_error() { return apex::last_error.c_str(); }
