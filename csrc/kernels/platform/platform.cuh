// The few things that differ between CUDA and HIP. Each platform's file gives
//
//   APEX_RUNTIME(Name)       the runtime's cudaName or hipName, and the attributes that Gpu reads
//   exchange(value, mask)    the value of the thread whose lane number differs in `mask`; the whole
//                            wave must call it
//   prefetch(address)        starts to bring a cache line into L2
//   start_copy(shared, global), finish_copies()
//                            moves a vector or a float without a register; waits for this thread's
//   close_copies(), finish_copies_but<n>()
//                            ends a group of those, and waits for all groups but the last n
//   forget_derived(word)     makes the compiler drop what it has derived from a word, which frees
//                            the registers holding that
//   from_f16_pair, to_f16_pair, to_bf16_pair
//                            two 16-bit numbers in a word, the first in the low half
//   cluster_size(), cluster_rank(), cluster_index(), cluster_barrier(), in_block(address, rank)
//                            blocks that run together and read each other's shared memory. Where a
//                            GPU or a launch has no clusters, each block is one.
//   cluster_meeting()        a barrier that does not wait for stores to land
//   Mailbox                  if APEX_WITH_MAILBOXES: lies in shared memory, and is opened before a
//                            meeting. In each round one thread says how many bytes to expect, any
//                            block sends values to an address in this one, and all threads wait.
//                            It is closed once the last thread has waited.
//
// A wave has 32 or 64 lanes: kernels call wave_width(), and the host asks the device.
#pragma once

#include <stdint.h>
#include <string.h>

#define APEX_DEVICE __device__ __forceinline__

#ifdef __HIPCC__
#include "platform/hip.cuh"
#else
#include "platform/cuda.cuh"
#endif

namespace apex {

constexpr int kLargestCluster = 8;

#ifdef APEX_WITHOUT_CLUSTERS
APEX_DEVICE int cluster_size() { return 1; }
APEX_DEVICE int cluster_rank() { return 0; }
APEX_DEVICE unsigned cluster_index() { return blockIdx.x; }
APEX_DEVICE void cluster_barrier() {}
APEX_DEVICE void cluster_meeting() {}

template <class T>
APEX_DEVICE T* in_block(T* address, int) {
  return address;
}
#endif

#ifdef APEX_WITHOUT_BACKGROUND_COPIES
template <class T>
APEX_DEVICE void start_copy(T* shared, const T* global) {
  *shared = *global;
}

APEX_DEVICE void finish_copies() {}
APEX_DEVICE void close_copies() {}
template <int>
APEX_DEVICE void finish_copies_but() {}
#endif

// A kernel that computes for long between its loads keeps a fast bus busy by starting later rows on
// their way into L2. GPUs from before clusters have slower buses, and often too small a cache.
constexpr int kBytesAhead = 4 << 20, kLineBytes = 128;

APEX_DEVICE void look_ahead([[maybe_unused]] const void* address) {
#ifndef APEX_WITHOUT_CLUSTERS
  prefetch(address);
#endif
}

// The shared memory that the launch asked for.
template <class T>
APEX_DEVICE T* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<T*>(memory);
}

}  // namespace apex
