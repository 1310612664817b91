// Blocks that share a row. If a cluster has several, each is whole waves and blockDim.y is 1.
#pragma once

#include "common/reduce.cuh"
#include "common/rows.cuh"

namespace apex {

#ifndef APEX_WITH_MAILBOXES
// What platform/platform.cuh describes. This one also waits for every store that the block has
// made.
struct Mailbox {
  APEX_DEVICE void open() {}
  APEX_DEVICE void close() {}
  APEX_DEVICE void expect(int) {}
  template <class A>
  APEX_DEVICE void send(A value, A* address, int rank) {
    *in_block(address, rank) = value;
  }
  APEX_DEVICE void wait(int) { cluster_barrier(); }
};
#endif

// Tells each block of a cluster kCount values of every block. Every thread of the cluster makes
// every call, through one object, and a block passes a LaneSum between two calls.
template <class A, int kCount, bool kClusters = true>
class ClusterGather {
 public:
  // A kernel that is never launched in clusters saves registers by saying so.
  APEX_DEVICE static int blocks() { return kClusters ? cluster_size() : 1; }
  // Whose values this thread receives.
  APEX_DEVICE static int sender() { return threadIdx.x % kLargestCluster; }

  APEX_DEVICE ClusterGather() {
    if (blocks() == 1) return;
    // The compiler tells synccheck how many there are by counting the instructions that open one.
    if (threadIdx.x == 0) inbox(0).mailbox.open(), inbox(1).mailbox.open();
    cluster_meeting();
  }

  APEX_DEVICE ~ClusterGather() {
    if (blocks() == 1) return;
    __syncthreads();
    if (threadIdx.x == 0) inbox(0).mailbox.close(), inbox(1).mailbox.close();
  }

  // Trades this block's values for those of sender(), unless the cluster has no such block.
  APEX_DEVICE void operator()(A (&values)[kCount]) {
    // Calls alternate between two inboxes, since one block can be a call ahead of another.
    Inbox& in = inbox(calls_ % 2);
    if (threadIdx.x == 0) in.mailbox.expect(blocks() * sizeof(values));
    if (threadIdx.x < blocks()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        in.mailbox.send(values[i], &in.values[i][cluster_rank()], threadIdx.x);
      }
    }
    in.mailbox.wait(calls_++ / 2);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = sender() < blocks() ? in.values[i][sender()] : 0;
  }

  // Adds up what the threads have made of their senders' values.
  template <int kSums>
  APEX_DEVICE static void add_up(A (&values)[kSums]) {
    LaneSum<A, kSums>::within_wave(values, kLargestCluster);
  }

 private:
  struct Inbox {
    Mailbox mailbox;
    A values[kCount][kLargestCluster];
  };

  APEX_DEVICE static Inbox& inbox(int turn) {
    __shared__ Inbox inboxes[2];
    return inboxes[turn];
  }

  unsigned calls_ = 0;
};

// LaneSum over all the blocks of a cluster.
template <class A, int kCount = 1, bool kClusters = true>
class ClusterSum {
 public:
  APEX_DEVICE static int blocks() { return decltype(gather_)::blocks(); }

  APEX_DEVICE void operator()(A (&values)[kCount]) {
    lane_sum_(values);
    if (blocks() == 1) return;
    gather_(values);
    gather_.add_up(values);
  }

  APEX_DEVICE A operator()(A value) {
    A values[1] = {value};
    (*this)(values);
    return values[0];
  }

 private:
  LaneSum<A, kCount> lane_sum_;
  ClusterGather<A, kCount, kClusters> gather_;
};

// A multiprocessor holds three of these, at 64 registers a thread.
constexpr int kSmallBlock = 320;

inline dim3 cluster_block(const Gpu& gpu, int lanes, int cluster) {
  return dim3(round_lanes(gpu, ceil_div(lanes, cluster)));
}

// The size of cluster with which the device holds the most rows at once, in blocks of at most
// `most_lanes`. Small blocks hide each other's barriers, so they have at most `lanes_a_block` if a
// cluster allows. It is 0 if none will do: a slice of a GPU may hold no large one.
template <class Kernel>
int cluster_for(const Gpu& gpu, Kernel kernel, int64_t lanes, int most_lanes, int lanes_a_block,
                int shared_a_lane = 0) {
  if (lanes > kLargestCluster * most_lanes || !gpu.runs_in_clusters(kernel)) return 0;
  int best = 0, most_rows = 0;
  for (int cluster = kLargestCluster; cluster > 1; --cluster) {
    if (cluster * (best ? lanes_a_block : most_lanes) < lanes) break;
    const dim3 block = cluster_block(gpu, lanes, cluster);
    const int rows = gpu.resident_blocks(kernel, block, cluster, shared_a_lane * block.x) / cluster;
    if (rows > most_rows) best = cluster, most_rows = rows;
  }
  return best;
}

}  // namespace apex
