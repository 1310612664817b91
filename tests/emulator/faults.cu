// Kernels with one fault each, for the tests of the emulator itself.
#include <string>

#include "common/runtime.cuh"

namespace apex {
namespace {

__global__ void __launch_bounds__(96) shuffle(float* out, int lanes, int mask) {
  if (threadIdx.x < lanes) out[threadIdx.x] = exchange(float(threadIdx.x), mask);
}

__global__ void return_early(int threads) {
  if (threadIdx.x < threads) __syncthreads();
}

__global__ void meet_apart() {
  if (threadIdx.x < 64) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

// Each wave reads what the other has written.
__global__ void trade(float* out, bool waits) {
  __shared__ float values[128];
  values[threadIdx.x] = threadIdx.x;
  if (waits) __syncthreads();
  out[threadIdx.x] = values[threadIdx.x ^ 64];
}

__global__ void write_dynamic(int at) { dynamic_shared<char>()[at] = 0; }

struct Large {
  char bytes[4097];
};

__global__ void take(Large) {}

}  // namespace
}  // namespace apex

// `out` has 128 elements.
APEX_API int32_t apex_fault(const char* name, float* out) {
  using namespace apex;
  return entry_point({}, [&, fault = std::string(name)](const Gpu& gpu) {
    if (fault == "no fault in a shuffle") gpu.launch(shuffle, 1, 64, out, 64, 32);
    if (fault == "half a wave shuffles") gpu.launch(shuffle, 1, 64, out, 32, 1);
    if (fault == "half a wave exists") gpu.launch(shuffle, 1, 96, out, 96, 32);
    if (fault == "past the bounds") gpu.launch(shuffle, 1, 97, out, 0, 0);
    if (fault == "a lane returns") gpu.launch(return_early, 1, 64, 63);
    if (fault == "a wave returns") gpu.launch(return_early, 1, 128, 64);
    if (fault == "two barriers") gpu.launch(meet_apart, 1, 128);
    if (fault == "a large block") gpu.launch(return_early, 1, dim3(64, 17), 0);
    if (fault == "a long grid") gpu.launch(return_early, 1 << 22, 1024, 0);
    if (fault == "a high grid") gpu.launch(return_early, dim3(1, 65536), 1, 0);
    if (fault == "an empty grid") gpu.launch(return_early, 0, 1, 0);
    if (fault == "large arguments") gpu.launch(take, 1, 1, Large());
    if (fault == "no fault in shared memory")
      gpu.launch(trade, {1, 1, 65536 - 512}, 128, out, true);
    if (fault == "no barrier") gpu.launch(trade, 1, 128, out, false);
    if (fault == "too much in all") gpu.launch(trade, {1, 1, 65536 - 511}, 128, out, true);
    if (fault == "too much dynamic") gpu.launch(write_dynamic, {1, 1, 65537}, 1, 0);
    if (fault == "past the dynamic") gpu.launch(write_dynamic, {1, 1, 16}, 1, 16);
  });
}
