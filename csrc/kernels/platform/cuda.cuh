// What platform/platform.cuh describes, for CUDA.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define APEX_RUNTIME(name) cuda##name

namespace apex {

using Attribute = cudaDeviceAttr;
constexpr Attribute kMultiprocessors = cudaDevAttrMultiProcessorCount;
constexpr Attribute kWaveWidth = cudaDevAttrWarpSize;
constexpr Attribute kMostShared = cudaDevAttrMaxSharedMemoryPerBlockOptin;

// nvcc takes warpSize for a variable, and would divide by it in full.
APEX_DEVICE constexpr int wave_width() { return 32; }

template <class A>
APEX_DEVICE A exchange(A value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

#if __CUDA_ARCH__ >= 900
APEX_DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

APEX_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

APEX_DEVICE unsigned cluster_index() {
  unsigned index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

APEX_DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

APEX_DEVICE void cluster_meeting() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <class T>
APEX_DEVICE T* in_block(T* address, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  return address;
}

// st.async came with CUDA 12.1.
#if CUDART_VERSION >= 12010
#define APEX_WITH_MAILBOXES

class Mailbox {
 public:
  APEX_DEVICE void open() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                     offset_of(this))
                 : "memory");
  }

  APEX_DEVICE void close() {
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(offset_of(this)) : "memory");
  }

  APEX_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(offset_of(this)),
                 "r"(bytes)
                 : "memory");
  }

  APEX_DEVICE void send(float value, float* address, int rank) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     offset_in(rank, address)),
                 "f"(value), "r"(offset_in(rank, this))
                 : "memory");
  }

  APEX_DEVICE void send(double value, double* address, int rank) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(
                     offset_in(rank, address)),
                 "d"(value), "r"(offset_in(rank, this))
                 : "memory");
  }

  APEX_DEVICE void wait(int round) {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], %2; "
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(offset_of(this)), "r"(round & 1)
          : "memory");
    }
  }

 private:
  APEX_DEVICE static uint32_t offset_of(void* address) { return __cvta_generic_to_shared(address); }

  APEX_DEVICE static uint32_t offset_in(int rank, void* address) {
    uint32_t offset = offset_of(address);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(offset) : "r"(rank));
    return offset;
  }

  uint64_t state_;
};
#endif
#else
#define APEX_WITHOUT_CLUSTERS
#endif

#if __CUDA_ARCH__ >= 800
APEX_DEVICE void start_copy(uint4* shared, const uint4* global) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(shared))),
      "l"(global)
      : "memory");
}

APEX_DEVICE void start_copy(float* shared, const float* global) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(uint32_t(__cvta_generic_to_shared(shared))),
      "l"(global)
      : "memory");
}

APEX_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
APEX_DEVICE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroups>
APEX_DEVICE void finish_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}
#else
#define APEX_WITHOUT_BACKGROUND_COPIES
#endif

APEX_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

APEX_DEVICE void forget_derived(uint32_t& word) { asm volatile("" : "+r"(word)); }

APEX_DEVICE float2 from_f16_pair(uint32_t word) {
  return {__half2float(__ushort_as_half(word & 0xffff)),
          __half2float(__ushort_as_half(word >> 16))};
}

APEX_DEVICE uint32_t to_f16_pair(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

APEX_DEVICE uint32_t to_bf16_pair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

}  // namespace apex
