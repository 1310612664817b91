// What differs between CUDA and HIP where a kernel waits for another process.
//
// `ticks` is a clock that all blocks share, and that runs while they do not. `allocate_for_peers`
// gives memory whose writes another GPU sees while a kernel runs.
#pragma once

#include "common/runtime.cuh"

namespace apex {

#ifdef __HIPCC__
APEX_DEVICE uint64_t ticks() { return wall_clock64(); }

inline Status ticks_a_second(int device, double* rate) {
  int kilohertz = 0;
  const Status status = hipDeviceGetAttribute(&kilohertz, hipDeviceAttributeWallClockRate, device);
  *rate = 1e3 * kilohertz;
  return status;
}

inline Status allocate_for_peers(void** data, size_t bytes) {
  return hipExtMallocWithFlags(data, bytes, hipDeviceMallocFinegrained);
}
#else
APEX_DEVICE uint64_t ticks() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

inline Status ticks_a_second(int, double* rate) {
  *rate = 1e9;
  return cudaSuccess;
}

inline Status allocate_for_peers(void** data, size_t bytes) { return cudaMalloc(data, bytes); }
#endif

}  // namespace apex
