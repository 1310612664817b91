// Two sums for each channel. A thread adds in fp32, and everything after that is in fp64 and in a
// fixed order: a block leaves its shares in the workspace, and a second kernel adds them up.
#include "common/reduce.cuh"
#include "common/runs.cuh"
#include "contrib/channels.cuh"

namespace apex::channels {
namespace {

// Narrow strips leave two doubles for each column, which this many rows outweigh.
constexpr int kLeastRows = 64;

// A plane has one slot for its sums, and a narrow strip has one for each element.
__host__ __device__ int slots_of(const Walk& walk, int count) { return walk.planes ? 1 : count; }

// Adds up the block's terms, and writes them into shares[slot][share].
template <class Run>
APEX_DEVICE void leave_shares(const Walk& walk, const Walker<Run>& walker,
                              double2 (&terms)[Run::kCount], double2* shares) {
  constexpr int kCount = Run::kCount;
  __shared__ double waves[kThreads / 32][kMostLanes * kCount][2];
  const int slots = slots_of(walk, kCount), lanes = blockDim.x;
  const int thread = threadIdx.y * lanes + threadIdx.x;
  if (walk.planes) {
#pragma unroll
    for (int j = 1; j < kCount; ++j) terms[0].x += terms[j].x, terms[0].y += terms[j].y;
  }
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    if (j >= slots) continue;
#pragma unroll 1
    for (int mask = lanes; mask < wave_width(); mask *= 2) {
      terms[j].x += exchange(double(terms[j].x), mask);
      terms[j].y += exchange(double(terms[j].y), mask);
    }
    if (thread % wave_width() >= lanes) continue;
    double* pair = waves[thread / wave_width()][threadIdx.x * slots + j];
    pair[0] = terms[j].x, pair[1] = terms[j].y;
  }
  __syncthreads();
  const int64_t slot = walker.first_strip() * slots + thread;
  if (thread >= lanes * slots || slot >= walk.strips * slots) return;
  double first = 0, second = 0;
  for (int wave = 0; wave < kThreads / wave_width(); ++wave) {
    first += waves[wave][thread][0], second += waves[wave][thread][1];
  }
  shares[slot * walk.shares + walker.share()] = make_double2(first, second);
}

// Sums of the distances from the channel's first value, and of their squares. That value may be an
// outlier, so a thread measures from its own first one, and moves its sums over in fp64.
template <class Run>
__global__ void __launch_bounds__(kThreads) distances(Walk walk, ApexArray x, double2* shares) {
  constexpr int kCount = Run::kCount;
  Walker<Run> walker(walk);
  float common[kCount], own[kCount] = {}, sums[kCount] = {}, squares[kCount] = {};
  walker.gather(x, 0, common, walk.inner);
  if (walker.has_run()) Run::at(x, walker.index()).unpack(own);
  int count = 0;
  walker.template each<kCount == 1 ? 8 : 4>([&](int64_t index) { return Run::at(x, index); },
                                            [&](int64_t, const Run& run) {
                                              float values[kCount];
                                              run.unpack(values);
                                              ++count;
#pragma unroll
                                              for (int j = 0; j < kCount; ++j) {
                                                const float distance = values[j] - own[j];
                                                sums[j] += distance,
                                                    squares[j] += distance * distance;
                                              }
                                            });
  double2 terms[kCount];
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const double gap = double(own[j]) - common[j], sum = sums[j], moved = sum + count * gap;
    terms[j] = make_double2(moved, squares[j] + gap * (sum + moved));
  }
  leave_shares(walk, walker, terms, shares);
}

template <class Run>
struct Gated {
  Run dy, y, x;
};

template <class Run>
APEX_DEVICE void write_scaled(ApexArray array, int64_t index, const float* g, const float* scale) {
  if (!array.data) return;
  float values[Run::kCount];
#pragma unroll
  for (int j = 0; j < Run::kCount; ++j) values[j] = g[j] * scale[j];
  Run::write(array, index, values);
}

template <class Run>
__global__ void __launch_bounds__(kThreads, 2)
    gated_sums(Walk walk, ApexGatedSums args, double2* shares) {
  constexpr int kCount = Run::kCount;
  Walker<Run> walker(walk);
  float mean[kCount], scale[kCount], z_scale[kCount], sums[kCount] = {}, moments[kCount] = {};
  walker.gather(args.mean, 0, mean);
  walker.gather(args.scale, 1, scale);
  walker.gather(args.z_scale, 1, z_scale);
  walker.template each<kCount == 8 ? 3 : 4>(
      [&](int64_t index) {
        Gated<Run> in{Run::at(args.dy, index)};
        if (args.y.data) in.y = Run::at(args.y, index);
        if (args.x.data) in.x = Run::at(args.x, index);
        return in;
      },
      [&](int64_t index, const Gated<Run>& in) {
        float g[kCount], values[kCount];
        in.dy.unpack(g);
        if (args.y.data) {
          in.y.unpack(values);
#pragma unroll
          for (int j = 0; j < kCount; ++j) g[j] = values[j] <= 0 ? 0 : g[j];
        }
#pragma unroll
        for (int j = 0; j < kCount; ++j) sums[j] += g[j];
        if (args.x.data) {
          in.x.unpack(values);
#pragma unroll
          for (int j = 0; j < kCount; ++j) moments[j] += g[j] * (values[j] - mean[j]);
        }
        write_scaled<Run>(args.dx, index, g, scale);
        write_scaled<Run>(args.dz, index, g, z_scale);
      });
  double2 terms[kCount];
#pragma unroll
  for (int j = 0; j < kCount; ++j) terms[j] = make_double2(sums[j], moments[j]);
  leave_shares(walk, walker, terms, shares);
}

// A job is a channel. Given x, the sums are those of `distances`, and become mean and variance.
__global__ void __launch_bounds__(runs::kThreads)
    add_shares(int64_t first_block, ApexChannels shape, const double2* shares, int64_t each,
               ApexArray x, float* result) {
  const int64_t channel = runs::job_of(first_block);
  double sums[2] = {};
  for (int64_t i = threadIdx.x; i < each && channel < shape.channels; i += blockDim.x) {
    const double2 share = shares[channel * each + i];
    sums[0] += share.x, sums[1] += share.y;
  }
  LaneSum<double, 2>()(sums);
  if (threadIdx.x != 0 || channel >= shape.channels) return;
  if (x.data) {
    const double count = shape.outer * shape.inner, gap = sums[0] / count;
    const double variance = sums[1] / count - gap * gap;
    sums[0] = load<float>(x.data, x.dtype, channel * shape.inner) + gap;
    sums[1] = variance < 0 ? 0 : variance;
  }
  result[channel] = sums[0];
  result[shape.channels + channel] = sums[1];
}

template <class Run, class Arguments>
void sum(const Gpu& gpu, void (*kernel)(Walk, Arguments, double2*), const Arguments& args,
         const ApexChannels& shape, bool planes, ApexArray x, float* result,
         ApexWorkspace* workspace) {
  const Walk walk = plan(shape, Run::kCount, planes, gpu.resident_blocks(kernel, kThreads));
  const int64_t count = walk.strips * slots_of(walk, Run::kCount) * walk.shares;
  if (!reserve(workspace, count * sizeof(double2))) return;
  auto* shares = static_cast<double2*>(workspace->data);
  gpu.launch(kernel, walk.blocks(), walk.block(), walk, args, shares);
  const int64_t each = count / shape.channels;
  runs::launch_jobs(gpu, add_shares, shape.channels, runs::block_of(ceil_div(each, 2)), shape,
                    shares, each, x, result);
}

}  // namespace
}  // namespace apex::channels

using namespace apex;
using namespace apex::channels;

int32_t apex_channel_moments(ApexQueue queue, const ApexChannels* shape, ApexArray x,
                             float* moments, ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    with_run(*shape, {x}, true, kLeastRows, [&](auto run, bool planes) {
      using Run = decltype(run);
      sum<Run>(gpu, distances<Run>, x, *shape, planes, x, moments, workspace);
    });
  });
}

int32_t apex_gated_sums(ApexQueue queue, const ApexGatedSums* args, float* sums,
                        ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    const auto arrays = {args->dy, args->y, args->x, args->dx, args->dz};
    with_run(args->shape, arrays, true, kLeastRows, [&](auto run, bool planes) {
      using Run = decltype(run);
      sum<Run>(gpu, gated_sums<Run>, *args, args->shape, planes, {}, sums, workspace);
    });
  });
}
