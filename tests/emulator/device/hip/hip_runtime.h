// Stands in for HIP's header, with as much of the language and the runtime as the kernels use.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>

#include "lanes.h"

// The tags and the padding let image.cpp find kernels, their bounds and their shared memory in the
// library's own file. Blocks run one at a time, so a thread's variable can serve as a block's.
#define __global__ __attribute__((abi_tag("kernel")))
#define __shared__ __attribute__((abi_tag("shared"))) thread_local
// g++ crashes on the bare name of a constant.
#define __launch_bounds__(threads, ...) \
  __attribute__((patchable_function_entry((threads) + 0, (threads) + 0)))
#define __device__
#define __host__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline double2 make_double2(double x, double y) { return {x, y}; }
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

using emulator::blockDim, emulator::blockIdx, emulator::dim3, emulator::gridDim,
    emulator::threadIdx;
constexpr int warpSize = emulator::kWave;

template <class A>
A __shfl_xor(A value, int mask) {
  static_assert(sizeof(A) <= sizeof(uint64_t));
  uint64_t word = 0;
  memcpy(&word, &value, sizeof(A));
  word = emulator::shuffle(word, mask);
  memcpy(&value, &word, sizeof(A));
  return value;
}

#define __syncthreads() ((void)emulator::barrier(false, __FILE__, __LINE__))
#define __syncthreads_or(vote) emulator::barrier(vote, __FILE__, __LINE__)
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
uint64_t wall_clock64();

using std::max, std::min;
#define __expf expf
#define __float_as_uint(value) __builtin_bit_cast(uint32_t, float(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, uint32_t(bits))
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

enum hipError_t {
  hipSuccess,
  hipErrorInsufficientDriver,
  hipErrorInvalidDevice,
  hipErrorInvalidDeviceFunction,
  hipErrorInvalidValue,
  hipErrorLaunchFailure,
  hipErrorNoBinaryForGpu,
  hipErrorNoDevice,
  hipErrorNotSupported,
  hipErrorOutOfMemory,
};
enum hipDeviceAttribute_t {
  hipDeviceAttributeMaxSharedMemoryPerBlock,
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeWallClockRate,
  hipDeviceAttributeWarpSize,
};
enum hipFuncAttribute { hipFuncAttributeMaxDynamicSharedMemorySize };
constexpr unsigned hipDeviceMallocFinegrained = 1, hipIpcMemLazyEnablePeerAccess = 1;

using hipStream_t = struct hipStream*;
struct hipDeviceProp_t {
  char name[256], gcnArchName[256];
};
struct hipIpcMemHandle_t {
  char reserved[64];
};

hipError_t hipSetDevice(int device);
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);
hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t error);

hipError_t hipFuncSetAttribute(const void* kernel, hipFuncAttribute which, int value);
hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel,
                                                        int threads, size_t shared_bytes);
hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           size_t shared_bytes, hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);

hipError_t hipExtMallocWithFlags(void** data, size_t bytes, unsigned flags);
hipError_t hipFree(void* data);
hipError_t hipMemsetAsync(void* data, int value, size_t bytes, hipStream_t stream);
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* data);
hipError_t hipIpcOpenMemHandle(void** data, hipIpcMemHandle_t handle, unsigned flags);
