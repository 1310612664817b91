// What norm/forward.cu computes, for rows whose weight and bias outgrow the L1 cache.
//
// Just enough clusters run to fill the device, and each walks down the rows. Its blocks take a tile
// of columns each, and keep that tile's weight and bias in shared memory. A block finds its own
// mean and the squares about that, so the cluster trades values only once a row.
#pragma once

#include "common/cluster.cuh"
#include "norm/terms.cuh"

namespace apex::wide {

constexpr int kMostLanes = 512, kBytesALane = 4 * kVectorBytes;

template <class Access>
constexpr int kPacksOf = kBytesALane / sizeof(typename Access::Pack);

// Turns a tile's mean and squares into those of its row.
APEX_DEVICE void join_tiles(ClusterGather<float, 2>& gather, int row_cols, int tile, float& mean,
                            float& squares) {
  float sent[] = {mean, squares};
  gather(sent);
  const float count = max(min(row_cols - gather.sender() * tile, tile), 0);
  float total[] = {count * sent[0]};
  gather.add_up(total);
  mean = total[0] / row_cols;
  total[0] = sent[1] + count * (sent[0] - mean) * (sent[0] - mean);
  gather.add_up(total);
  squares = total[0];
}

// blockIdx.x is the tile.
template <class Access>
__global__ void __launch_bounds__(kMostLanes, 2)
    norm_forward(const ApexNorm norm, const ApexArray x, const ApexArray y) {
#ifndef APEX_WITHOUT_CLUSTERS
  using Pack = typename Access::Pack;
  constexpr int kWidth = Access::kWidth, kPacks = kPacksOf<Access>;
  // Single elements gain from fetching the next row early. Vectors and pairs lose.
  constexpr bool kAhead = std::is_same_v<Access, ElementAccess<float>>;
  const int tile = blockDim.x * kPacks * kWidth, start = blockIdx.x * tile;
  const int cols = min(int(norm.cols) - start, tile);
  Held<Access, kPacks> held;
  if (kAhead) held.fetch(x, blockIdx.y * norm.cols + start, cols);
  // A thread reads back only what it has put there.
  Pack* weights = dynamic_shared<Pack>() + threadIdx.x;
  Pack* biases = weights + kPacks * blockDim.x;
  each_pack<Access, kPacks>(cols, [&](int p) {
    if (norm.weight.data) weights[p * blockDim.x] = read_pack<Access>(norm.weight, start, cols, p);
    if (norm.bias.data) biases[p * blockDim.x] = read_pack<Access>(norm.bias, start, cols, p);
  });
  LaneSum<float> lane_sum;
  ClusterGather<float, 2> gather;

  for (int64_t row = blockIdx.y; row < norm.rows; row += gridDim.y) {
    const int64_t offset = row * norm.cols + start;
    if (!kAhead) held.fetch(x, offset, cols);
    held.settle(x.dtype);
    if (kAhead)
      held.fetch(x, offset + gridDim.y * norm.cols, row + gridDim.y < norm.rows ? cols : 0);

    float mean = 0;
    if (!norm.rms) {
      mean =
          lane_sum(held.sum(cols, [](auto& values, int) { return sum_of(values); })) / max(cols, 1);
    }
    float squares = lane_sum(held.sum(
        cols, [&](auto& values, int p) { return sum_of_squares<Access>(values, mean, cols, p); }));
    join_tiles(gather, norm.cols, tile, mean, squares);
    const float invvar = inverse_sqrt(divide(squares, float(norm.cols)) + float(norm.eps));
    if (threadIdx.x == 0 && start == 0) keep_statistics(norm, row, mean, invvar);

    held.sum(cols, [&](float (&values)[kWidth], int p) {
      float other[kWidth];
#pragma unroll
      for (float& value : values) value = (value - mean) * invvar;
      if (norm.weight.data) {
        Access::unpack(Pack(weights[p * blockDim.x]), other);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) values[j] *= other[j];
      }
      if (norm.bias.data) {
        Access::unpack(Pack(biases[p * blockDim.x]), other);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) values[j] += other[j];
      }
      Access::write(y, offset, cols, p, values);
      return 0.0f;
    });
  }
#endif
}

// Returns false, having done nothing, for other rows and on a GPU without clusters.
template <class Access>
bool try_forward(const Gpu& gpu, const ApexNorm& norm, ApexArray x, ApexArray y) {
  const auto kernel = norm_forward<Access>;
  const int64_t lanes = ceil_div(norm.cols, Access::kWidth * kPacksOf<Access>);
  if (lanes <= (Access::kVectors ? 2 : 1) * kMostLanes) return false;
  const int cluster = cluster_for(gpu, kernel, lanes, kMostLanes, kSmallBlock, 2 * kBytesALane);
  if (!cluster) return false;
  const dim3 block = cluster_block(gpu, lanes, cluster);
  const int shared = 2 * kBytesALane * block.x;
  const int64_t walkers =
      std::min<int64_t>(gpu.resident_blocks(kernel, block, cluster, shared) / cluster, norm.rows);
  gpu.launch(kernel, {dim3(cluster, walkers), cluster, shared}, block, norm, x, y);
  return true;
}

}  // namespace apex::wide
