// HIP's runtime for one small GPU with AMD's limits. A launch has ended when its call returns.
#include <stdlib.h>

#include <chrono>
#include <mutex>
#include <set>
#include <stdexcept>

#include "apex/abi.h"
#include "hip/hip_runtime.h"
#include "image.h"
#include "signatures.h"

namespace emulator {
constexpr size_t kSharedBytes = 64 * 1024, kMostArgumentBytes = 4096;
// So few that small tensors fill the GPU, and blocks walk on to further rows.
constexpr int kMultiprocessors = 4, kThreadsEach = 2048;
}  // namespace emulator

// dynamic_shared() declares it. The second half takes what a kernel writes past its end.
namespace apex {
__shared__ uint4 memory[2 * emulator::kSharedBytes / sizeof(uint4)];
}

namespace emulator {
namespace {

struct Record {
  Signature signature;
  std::set<const Variable*> variables;  // those that it has been seen to write
  int64_t launches;
};

std::mutex mutex;
std::map<const void*, Record> records;
std::set<void*> allocations;
bool backwards = false;
thread_local std::string last_failure;

hipError_t failure(hipError_t error, const std::string& text) {
  last_failure = text;
  return error;
}

void within(const char* what, uint64_t count, uint64_t most) {
  if (count <= most) return;
  throw std::runtime_error(std::to_string(count) + " " + what + ", where the limit is " +
                           std::to_string(most));
}

// Shared memory starts as all ones, which is a NaN in each floating dtype.
char* address(const Variable& variable) {
  return reinterpret_cast<char*>(apex::memory) + variable.offset;
}

void spoil(const Variable& variable) { memset(address(variable), 0xff, variable.bytes); }

bool is_spoilt(const Variable& variable) {
  const char* bytes = address(variable);
  return bytes[0] == char(0xff) && !memcmp(bytes, bytes + 1, variable.bytes - 1);
}

void check_shared(Record& record, size_t dynamic_bytes) {
  if (!is_spoilt({ptrdiff_t(dynamic_bytes), sizeof(apex::memory) - dynamic_bytes})) {
    throw std::runtime_error("it wrote past its " + std::to_string(dynamic_bytes) +
                             " bytes of dynamic shared memory");
  }
  for (const Variable& variable : image().variables) {
    if (!is_spoilt(variable)) record.variables.insert(&variable);
  }
  size_t bytes = dynamic_bytes;
  for (const Variable* variable : record.variables) bytes += variable->bytes;
  within("bytes of shared memory", bytes, kSharedBytes);
}

void launch(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t dynamic_bytes) {
  Record& record = records.at(kernel);
  const uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z;
  const uint64_t threads = uint64_t(block.x) * block.y * block.z;
  if (!blocks || !threads) throw std::runtime_error("the launch is empty");
  within("threads in a block", threads,
         std::min(image().kernels.at(kernel).most_threads, kMostThreads));
  within("threads along x", uint64_t(grid.x) * block.x, UINT32_MAX);
  within("blocks along y or z", std::max(grid.y, grid.z), 65535);
  within("bytes of shared memory", dynamic_bytes, kSharedBytes);
  within("bytes of arguments", record.signature.argument_bytes, kMostArgumentBytes);

  spoil({0, sizeof(apex::memory)});
  for (const Variable& variable : image().variables) spoil(variable);
  gridDim = grid, blockDim = block, backwards = !backwards;
  const std::function<void()> body = [&] { record.signature.call(kernel, arguments); };
  for (uint64_t turn = 0; turn < blocks; ++turn) {
    const uint64_t index = backwards ? blocks - 1 - turn : turn;
    blockIdx = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    spoil({0, dynamic_bytes});
    for (const Variable* variable : record.variables) spoil(*variable);
    run_block(body, backwards);
    if (turn == 0 || turn == blocks - 1) check_shared(record, dynamic_bytes);
  }
  ++record.launches;
}

}  // namespace

void register_kernel(const void* kernel, Signature signature) {
  const std::lock_guard lock(mutex);
  records[kernel].signature = signature;
}

}  // namespace emulator

using namespace emulator;

// A line for each instance of each kernel: its finished launches, a space, and its name.
APEX_API const char* apex_emulator_launches() {
  const std::lock_guard lock(mutex);
  thread_local std::string lines;
  lines.clear();
  for (const auto& [address, kernel] : image().kernels) {
    lines += std::to_string(records[address].launches) + " " + kernel.name + "\n";
  }
  return lines.c_str();
}

hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           size_t shared_bytes, hipStream_t) {
  const std::lock_guard lock(mutex);
  const std::string& name = image().kernels.at(kernel).name;
  try {
    launch(kernel, grid, block, arguments, shared_bytes);
    return hipSuccess;
  } catch (const std::runtime_error& error) {
    return failure(hipErrorLaunchFailure, error.what() + (", in the emulated " + name));
  }
}

hipError_t hipFuncSetAttribute(const void*, hipFuncAttribute, int bytes) {
  if (size_t(bytes) <= kSharedBytes) return hipSuccess;
  return failure(hipErrorInvalidValue, "a block has only 64 KiB of shared memory");
}

hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads,
                                                        size_t shared_bytes) {
  *blocks = std::min<int>(kThreadsEach / threads, kSharedBytes / std::max<size_t>(shared_bytes, 1));
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  return device ? failure(hipErrorInvalidDevice, "the emulator has one GPU") : hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int) {
  switch (which) {
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
      return *value = kSharedBytes, hipSuccess;
    case hipDeviceAttributeMultiprocessorCount:
      return *value = kMultiprocessors, hipSuccess;
    case hipDeviceAttributeWallClockRate:
      return *value = 1000, hipSuccess;  // in kHz
    case hipDeviceAttributeWarpSize:
      return *value = kWave, hipSuccess;
  }
  return failure(hipErrorInvalidValue, "the emulator has no such attribute");
}

uint64_t wall_clock64() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {"emulator", APEX_HIP_ARCHITECTURES};
  return hipSuccess;
}

hipError_t hipGetLastError() { return hipSuccess; }

const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorNotSupported ? "not supported" : last_failure.c_str();
}

hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

hipError_t hipExtMallocWithFlags(void** data, size_t bytes, unsigned) {
  const std::lock_guard lock(mutex);
  if (posix_memalign(data, 256, bytes)) return failure(hipErrorOutOfMemory, "out of memory");
  allocations.insert(*data);
  return hipSuccess;
}

hipError_t hipFree(void* data) {
  const std::lock_guard lock(mutex);
  if (!allocations.erase(data)) return failure(hipErrorInvalidValue, "invalid argument");
  free(data);
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* data, int value, size_t bytes, hipStream_t) {
  memset(data, value, bytes);
  return hipSuccess;
}

// Other processes are not emulated.
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t*, void*) { return hipErrorNotSupported; }

hipError_t hipIpcOpenMemHandle(void**, hipIpcMemHandle_t, unsigned) { return hipErrorNotSupported; }
