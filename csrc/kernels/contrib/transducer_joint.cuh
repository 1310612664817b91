// The transducer's joint. The backward reads the gradient once for df and once for dg, so each sum
// stays within one thread.
#pragma once

#include "apex/rules/transducer.h"
#include "common/rows.cuh"
#include "common/runs.cuh"

namespace apex::transducer {
namespace {

using runs::kThreads;

// A job is a row of the result.
template <class Access>
__global__ void __launch_bounds__(kThreads)
    join(int64_t first_block, ApexTransducerJoint joint, ApexArray out) {
  using A = typename Access::Arithmetic;
  constexpr int kWidth = Access::kWidth, kPacks = Access::kVectors ? 2 : 1;
  const ApexLattices& all = joint.lattices;
  const int64_t row = runs::job_of(first_block), tile = blockDim.x * kPacks * kWidth;
  if (row >= all.rows) return;
  const Place place = place_of(all, row);
  const int64_t f_offset = (place.b * all.frames + place.t) * all.cols;
  const int64_t g_offset = (place.b * all.steps + place.u) * all.cols;
#pragma unroll 1
  for (int64_t start = 0; start < all.cols; start += tile) {
    const int cols = min(all.cols - start, tile);
    Held<Access, kPacks> fs, gs;
    fs.fetch(joint.f, f_offset + start, place.is_node ? cols : 0);
    gs.fetch(joint.g, g_offset + start, place.is_node ? cols : 0);
    fs.settle(joint.f.dtype);
    gs.settle(joint.g.dtype);
    each_pack<Access, kPacks>(cols, [&](int p) {
      A f[kWidth], g[kWidth];
      Access::unpack(fs.packs[p], f);
      Access::unpack(gs.packs[p], g);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        f[j] = place.is_node ? joined(f[j], g[j], joint.relu) : A(place.filler());
      }
      Access::write(out, row * all.cols + start, cols, p, f);
    });
  }
}

// A job is one of the `tiles` of a row of dg or, after those longer ones, of df.
template <class Access>
__global__ void __launch_bounds__(kThreads, 3)
    sum_lines(int64_t first_block, ApexTransducerJoint joint, ApexArray dout, ApexArray df,
              ApexArray dg, int64_t tiles) {
  using A = typename Access::Arithmetic;
  constexpr int kWidth = Access::kWidth;
  const ApexLattices& all = joint.lattices;
  const int64_t job = runs::job_of(first_block), g_rows = all.batch * all.steps;
  const int64_t rank = job / tiles, tile = blockDim.x * kWidth, start = (job - rank * tiles) * tile;
  const int cols = min(all.cols - start, tile);
  if (rank >= g_rows + all.batch * all.frames || !Access::has(cols, 0)) return;
  const bool of_f = rank >= g_rows;
  const int64_t row = of_f ? rank - g_rows : rank, offset = row * all.cols + start;
  const Line line = line_of(all, of_f, row);
  const ApexArray partners = of_f ? joint.g : joint.f;
  A values[kWidth], sums[kWidth] = {};
  Access::unpack(read_pack<Access>(of_f ? joint.f : joint.g, offset, cols, 0), values);

  const int64_t step = line.stride * all.cols;
  int64_t left = line.count, node = line.first * all.cols + start;
  int64_t partner = line.first_partner * all.cols + start;
  const auto add_nodes = [&](auto at_once) {
    constexpr int kAtOnce = decltype(at_once)::value;
#pragma unroll 1
    for (; left >= kAtOnce; left -= kAtOnce) {
      typename Access::Fetched fetched[kAtOnce][2] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, node += step, partner += all.cols) {
        fetched[i][0] = Access::fetch(dout, node, cols, 0);
        if (joint.relu) fetched[i][1] = Access::fetch(partners, partner, cols, 0);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        A gradients[kWidth], others[kWidth];
        Access::unpack(Access::settle(fetched[i][0], dout.dtype), gradients);
        Access::unpack(Access::settle(fetched[i][1], partners.dtype), others);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          if (passes(values[j], others[j], joint.relu)) sums[j] += gradients[j];
        }
      }
    }
  };
  if constexpr (Access::kVectors) add_nodes(std::integral_constant<int, 4>());
  add_nodes(std::integral_constant<int, 1>());
  Access::write(of_f ? df : dg, offset, cols, 0, sums);
}

}  // namespace
}  // namespace apex::transducer

int32_t apex_transducer_joint_forward(ApexQueue queue, const ApexTransducerJoint* joint,
                                      ApexArray out) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    const ApexLattices& all = joint->lattices;
    with_access<false>(all.cols, {out, joint->f, joint->g}, [&](auto access) {
      // Few lanes to a row, since each of them first works out the row's place.
      const dim3 block = runs::block_of(std::max<int64_t>(all.cols / 64, 4), 32);
      runs::launch_jobs(gpu, join<decltype(access)>, all.rows, block, *joint, out);
    });
  });
}

int32_t apex_transducer_joint_backward(ApexQueue queue, const ApexTransducerJoint* joint,
                                       ApexArray dout, ApexArray df, ApexArray dg) {
  using namespace apex;
  using namespace apex::transducer;
  return entry_point(queue, [&](const Gpu& gpu) {
    const ApexLattices& all = joint->lattices;
    with_access<false>(all.cols, {dout, joint->f, joint->g, df, dg}, [&](auto access) {
      using Access = decltype(access);
      const dim3 block = runs::block_of(ceil_div(all.cols, Access::kWidth), 64);
      const int64_t tiles = ceil_div(all.cols, block.x * Access::kWidth);
      runs::launch_jobs(gpu, sum_lines<Access>, all.batch * (all.frames + all.steps) * tiles, block,
                        *joint, dout, df, dg, tiles);
    });
  });
}
