#include "runtime.cuh"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace apex {
namespace {

thread_local std::string last_error;

}  // namespace

Gpu::Gpu(ApexQueue queue) : queue_(queue) { check(APEX_RUNTIME(SetDevice)(queue.device)); }

int Gpu::multiprocessors() const { return attribute(kMultiprocessors); }

int Gpu::wave() const { return attribute(kWaveWidth); }

int Gpu::resident_blocks(const void* kernel, int threads) const {
  int blocks = 0;
  check(APEX_RUNTIME(OccupancyMaxActiveBlocksPerMultiprocessor)(&blocks, kernel, threads, 0));
  return std::max(blocks, 1) * multiprocessors();
}

void Gpu::launch(const void* kernel, dim3 grid, dim3 block, void** arguments) const {
  check(APEX_RUNTIME(LaunchKernel)(kernel, grid, block, arguments, 0,
                                   APEX_RUNTIME(Stream_t)(queue_.stream)));
}

int Gpu::attribute(Attribute which) const {
  int value = 0;
  check(APEX_RUNTIME(DeviceGetAttribute)(&value, which, queue_.device));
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
