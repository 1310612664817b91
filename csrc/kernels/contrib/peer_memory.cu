// A block exchanges one part of both halos with the neighbours' blocks of the same number.
//
// It copies its part into its own buffer, and raises a flag there. The neighbour copies the part
// out and lowers the flag, and the block ends once it has seen that. So no state outlives the
// kernel, and a graph can replay it. A raised flag is 64 bits that depend on the direction, size
// and tag, and that a buffer's old contents do not plausibly hold.
#include "apex/peer_memory.h"

#include <algorithm>
#include <stdexcept>

#include "platform/peers.cuh"

namespace apex {
namespace {

using Flag = volatile uint64_t;
using Handle = APEX_RUNTIME(IpcMemHandle_t);
static_assert(sizeof(Handle) == APEX_PEER_HANDLE_BYTES);

constexpr int kThreads = 512, kMostBlocks = APEX_PEER_HEADER_BYTES / sizeof(Flag);

APEX_DEVICE Flag* flag_of(void* buffer) { return static_cast<Flag*>(buffer) + blockIdx.x; }

APEX_DEVICE char* halo_in(void* buffer) {
  return static_cast<char*>(buffer) + APEX_PEER_HEADER_BYTES;
}

// Copies this block's part, or without a source fills it with `word`.
APEX_DEVICE void move_part(void* to, const void* from, int64_t bytes, uint32_t word = 0) {
  const int64_t vectors = bytes / sizeof(uint4), thread = blockIdx.x * kThreads + threadIdx.x;
  for (int64_t i = thread; i < vectors; i += gridDim.x * kThreads) {
    static_cast<uint4*>(to)[i] =
        from ? static_cast<const uint4*>(from)[i] : make_uint4(word, word, word, word);
  }
  const int64_t i = vectors * sizeof(uint4) + thread;
  if (i < bytes) static_cast<char*>(to)[i] = from ? static_cast<const char*>(from)[i] : char(word);
}

// Once the whole block's reads and writes are done.
APEX_DEVICE void set(Flag* flag, uint64_t value) {
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *flag = value;
}

// Returns to the whole block whether the flag took this value in time.
APEX_DEVICE bool wait_for(Flag* flag, uint64_t value, int64_t limit, volatile int32_t* failed) {
  bool late = false;
  if (threadIdx.x == 0) {
    const uint64_t start = ticks();
    while (!late) {
      // The clock is read first, since this process may lose the GPU between the two.
      const int64_t waited = ticks() - start;
      if (*flag == value) break;
      // What is queued behind a failure gives up early.
      late = waited > limit || (waited > limit / 1024 && *failed);
    }
    if (late) *failed = 1;
    __threadfence_system();
  }
  return !__syncthreads_or(late);
}

// `raised` is the flag of a halo that goes left, and one more that of a halo that goes right.
__global__ void __launch_bounds__(kThreads)
    exchange_halos(ApexHalos args, uint64_t raised, int64_t limit) {
#pragma unroll 1
  for (int step = 0; step < 6; ++step) {
    const int right = step % 2;
    const ApexHaloSide side = right ? args.right : args.left;
    if (!side.theirs) {
      if (step >= 4) move_part(side.into, nullptr, args.bytes);
    } else if (step < 2) {
      move_part(halo_in(side.own), side.out, args.bytes);
      set(flag_of(side.own), raised + right);
    } else if (step < 4) {
      const bool came = wait_for(flag_of(side.theirs), raised + !right, limit, args.failed);
      move_part(side.into, came ? halo_in(side.theirs) : nullptr, args.bytes, ~0u);
      if (came) set(flag_of(side.theirs), 0);
    } else if (!wait_for(flag_of(side.own), 0, limit, args.failed)) {
      set(flag_of(side.own), 0);
    }
  }
}

void check(Status status, const char* failure, const char* remedy) {
  if (status == APEX_RUNTIME(Success)) return;
  (void)APEX_RUNTIME(GetLastError)();
  throw std::runtime_error(std::string("peer memory: ") + failure + " (" +
                           APEX_RUNTIME(GetErrorString)(status) + "). " + remedy);
}

constexpr const char* kOwnAddress = "Pass an address that allocate_raw gave this process.";
constexpr const char* kEarlierKernel = "An earlier kernel may be the cause.";

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_peer_allocate(ApexQueue queue, int64_t bytes, int64_t* address) {
  return entry_point(queue, [&](const Gpu&) {
    // The driver shares whole pages of this size, which must hold nothing else.
    constexpr int64_t kPage = 2 << 20;
    const int64_t size = std::max<int64_t>(ceil_div(bytes, kPage), 1) * kPage;
    const auto stream = APEX_RUNTIME(Stream_t)(queue.stream);
    void* data = nullptr;
    check(allocate_for_peers(&data, size), "cannot allocate it",
          "Ask for less, or call torch.cuda.empty_cache() first.");
    check(APEX_RUNTIME(MemsetAsync)(data, 0, size, stream), "cannot zero it", kEarlierKernel);
    check(APEX_RUNTIME(StreamSynchronize)(stream), "cannot zero it", kEarlierKernel);
    *address = reinterpret_cast<intptr_t>(data);
  });
}

int32_t apex_peer_free(ApexQueue queue, void* address) {
  return entry_point(queue, [&](const Gpu&) {
    check(APEX_RUNTIME(Free)(address), "cannot free it", kOwnAddress);
  });
}

int32_t apex_peer_export(ApexQueue queue, void* address, void* handle) {
  return entry_point(queue, [&](const Gpu&) {
    Handle made;
    check(APEX_RUNTIME(IpcGetMemHandle)(&made, address), "cannot share it", kOwnAddress);
    memcpy(handle, &made, sizeof(made));
  });
}

int32_t apex_peer_open(ApexQueue queue, const void* handle, int64_t* address) {
  return entry_point(queue, [&](const Gpu&) {
    Handle given;
    memcpy(&given, handle, sizeof(given));
    void* data = nullptr;
    check(APEX_RUNTIME(IpcOpenMemHandle)(&data, given, APEX_RUNTIME(IpcMemLazyEnablePeerAccess)),
          "cannot map another rank's",
          "The ranks must be processes of one machine that see each other's GPUs, with peer access "
          "between those. Otherwise use HaloExchangerSendRecv.");
    *address = reinterpret_cast<intptr_t>(data);
  });
}

int32_t apex_peer_exchange(ApexQueue queue, const ApexHalos* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    double rate = 0;
    check(ticks_a_second(queue.device, &rate), "cannot read the GPU's clock", kEarlierKernel);
    const int64_t limit = std::min(args->timeout * rate, 1e18);
    const uint64_t mixed = args->bytes * 0x9e3779b97f4a7c15u ^ args->tag * 0xc2b2ae3d27d4eb4fu;
    const uint64_t raised = (mixed & ~uint64_t(3)) | 2;
    const int64_t blocks = ceil_div(args->bytes, kThreads * sizeof(uint4));
    gpu.launch(exchange_halos, unsigned(std::min<int64_t>(blocks, kMostBlocks)), kThreads, *args,
               raised, limit);
  });
}
