// A job is one channel of one sample.
#pragma once

#include "apex/batch_norm.h"
#include "common/reduce.cuh"
#include "common/runs.cuh"

namespace apex {
namespace {

__global__ void __launch_bounds__(runs::kThreads)
    channel_sums(int64_t first_block, ApexChannelSums args, float* result) {
  const int64_t plane = runs::job_of(first_block), planes = args.batch * args.channels;
  const float mean = args.mean[plane % args.channels];
  float sums[2] = {};
  runs::each_run<float>(plane < planes ? args.size : 0, [&](int64_t column, int count) {
    float dy[8], x[8], total = 0, moment = 0;
    runs::read(args.dy, plane * args.size + column, count, dy);
    runs::read(args.x, plane * args.size + column, count, x, mean);
#pragma unroll
    for (int j = 0; j < 8; ++j) total += dy[j], moment += dy[j] * (x[j] - mean);
    sums[0] += total;
    sums[1] += moment;
  });
  LaneSum<float, 2>()(sums);
  if (threadIdx.x != 0 || plane >= planes) return;
  result[plane] = sums[0];
  result[planes + plane] = sums[1];
}

}  // namespace
}  // namespace apex

int32_t apex_channel_sums(ApexQueue queue, const ApexChannelSums* args, float* sums) {
  using namespace apex;
  return entry_point(queue, [&](const Gpu& gpu) {
    runs::launch_jobs(gpu, channel_sums, args->batch * args->channels,
                      runs::block_of(ceil_div(args->size, 32)), *args, sums);
  });
}
