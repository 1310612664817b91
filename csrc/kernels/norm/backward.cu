// With n the normalised input and g = dy * weight:
//
//   dx = invvar * (g - mean(g) - n * mean(g * n))     RMSNorm leaves out mean(g)
//   dweight = sum over rows of dy * n                 dbias = sum over rows of dy
//
// One kernel reads dy and the saved tensor once. It runs just enough blocks to fill the device;
// each walks down the rows, keeps its share of dweight and dbias in registers, and leaves that
// for a last, small kernel to add up. Rows too long for a block's registers are cut into tiles of
// columns. The blocks of a cluster take one each; failing that, the row's two means come from a
// kernel that runs first. Small batches, large ones and short odd rows have their own ways, in the
// headers.
#include "common/cluster.cuh"
#include "norm/few_rows.cuh"
#include "norm/piped_backward.cuh"
#include "norm/shares.cuh"
#include "norm/staged_backward.cuh"
#include "norm/terms.cuh"

namespace apex {
namespace {

// A block has kThreads, unless one row needs more.
constexpr int kThreads = 256, kMostThreads = 512;

// A thread's part of one tile of one row.
template <class Access, int kPacks>
struct RowPart {
  using A = typename Access::Arithmetic;
  static constexpr int kWidth = Access::kWidth;

  const ApexNorm& norm;
  const ApexNormGradients& gradients;
  const int64_t start, offset;
  const int cols;
  A mean = 0, invvar = 0;
  Held<Access, kPacks> held_dy, held_saved;

  APEX_DEVICE RowPart(const ApexNorm& norm, const ApexNormGradients& gradients, int64_t row,
                      int64_t start, int cols)
      : norm(norm),
        gradients(gradients),
        start(start),
        offset(row * norm.cols + start),
        cols(cols) {
    held_dy.fetch(gradients.dy, offset, cols);
    held_saved.fetch(gradients.saved, offset, cols);
    if (cols > 0) {
      if (!norm.rms && !gradients.from_output) mean = static_cast<const A*>(norm.mean)[row];
      invvar = static_cast<const A*>(norm.invvar)[row];
    }
  }

  APEX_DEVICE void settle() {
    held_dy.settle(gradients.dy.dtype);
    held_saved.settle(gradients.saved.dtype);
  }

  // Calls visit(p, dy, n, g) with the values of each pack. `weights` may hold the tile's, as
  // [pack][lane].
  template <class Visit>
  APEX_DEVICE void each(const typename Access::Pack* weights, Visit visit) {
    held_dy.compact();
    held_saved.compact();
    each_pack<Access, kPacks>(cols, [&](int p) {
      A dy[kWidth], n[kWidth], g[kWidth];
      if (weights && norm.weight.data) {
        const auto pack = weights[p * blockDim.x + threadIdx.x];
        Access::unpack(pack, g);
      } else {
        read_or<Access>(weights ? ApexArray{} : norm.weight, start, cols, p, A(1), g);
      }
      Access::unpack(held_saved.packs[p], n);
      if (gradients.from_output) {
        A bias[kWidth];
        read_or<Access>(norm.bias, start, cols, p, A(0), bias);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) n[j] = undo_affine(norm, n[j], g[j], bias[j]);
      } else {
#pragma unroll
        for (A& value : n) value = (value - mean) * invvar;
        clear_outside<Access>(cols, p, n);
      }
      Access::unpack(held_dy.packs[p], dy);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) g[j] *= dy[j];
      visit(p, dy, n, g);
    });
  }
};

// The sums of g and of g * n.
template <class A, int kWidth>
APEX_DEVICE void add_to_sums(A (&sums)[2], const A (&n)[kWidth], const A (&g)[kWidth]) {
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    sums[0] += g[j];
    sums[1] += g[j] * n[j];
  }
}

template <class Access, class A = typename Access::Arithmetic>
__global__ void __launch_bounds__(kMostThreads)
    sum_rows(const ApexNorm norm, const ApexNormGradients gradients, A* row_sums) {
  constexpr int kPacks = 2;
  const int64_t row = blockIdx.x, tile = blockDim.x * kPacks * Access::kWidth;
  A sums[2] = {};
  for (int64_t start = 0; start < norm.cols; start += tile) {
    RowPart<Access, kPacks> part(norm, gradients, row, start, min(norm.cols - start, tile));
    part.settle();
    A of_tile[2] = {};
    part.each(nullptr, [&](int, auto&, auto& n, auto& g) { add_to_sums(of_tile, n, g); });
    sums[0] += of_tile[0];
    sums[1] += of_tile[1];
  }
  LaneSum<A, 2>()(sums);
  if (threadIdx.x < 2) row_sums[2 * row + threadIdx.x] = threadIdx.x ? sums[1] : sums[0];
}

// Starts a tile on its way into L2, which hides its latency and costs no register.
APEX_DEVICE void prefetch_tile(ApexArray array, int64_t offset, int cols) {
  constexpr int kStride = 64;
  const char* tile = static_cast<const char*>(array.data) + offset * size_of(array.dtype);
#pragma unroll 1
  for (int at = threadIdx.x * kStride; at < cols * size_of(array.dtype);
       at += blockDim.x * kStride) {
    prefetch(tile + at);
  }
}

// blockIdx.x is the tile. Blocks past the `walkers` sum columns instead, and leave no shares.
template <class Access, int kPacks, class A = typename Access::Arithmetic>
__global__ void __launch_bounds__(kMostThreads)
    norm_backward(const ApexNorm norm, const ApexNormGradients gradients, const A* row_sums,
                  A* shares, int walkers, bool prefetches) {
  constexpr int kWidth = Access::kWidth;
  const int64_t tile = blockDim.x * kPacks * kWidth, start = blockIdx.x * tile;
  const int cols = min(norm.cols - start, tile), stride = walkers * blockDim.y;
  A dweight[kPacks][kWidth] = {}, dbias[kPacks][kWidth] = {};
  ClusterSum<A, 2> cluster_sum;
  __shared__ union {
    typename Access::Pack weights[kPacks * kMostThreads];
    A shares[kMostThreads * kWidth];
  } buffer;
  if constexpr (Access::kVectors) {
    if (blockIdx.y >= walkers)
      return sum_columns<Access>(norm, gradients, blockIdx.y - walkers, buffer.shares);
  }
  if (norm.weight.data && threadIdx.y == 0) {
    each_pack<Access, kPacks>(cols, [&](int p) {
      buffer.weights[p * blockDim.x + threadIdx.x] = read_pack<Access>(norm.weight, start, cols, p);
    });
  }
  __syncthreads();
  const auto* weights = buffer.weights;

  // From the last row up: those are the ones that the kernel before has left in the cache.
  for (int64_t first = blockIdx.y * blockDim.y; first < norm.rows; first += stride) {
    const int64_t rank = first + threadIdx.y, row = norm.rows - 1 - rank;
    // Threads past the end still take part in the sums.
    RowPart<Access, kPacks> part(norm, gradients, row, start, rank < norm.rows ? cols : 0);
    if (prefetches && rank + stride < norm.rows) {
      const int64_t next = part.offset - stride * norm.cols;
      prefetch_tile(gradients.dy, next, cols);
      prefetch_tile(gradients.saved, next, cols);
    }
    part.settle();

    A sums[2] = {};
    part.each(weights, [&](int p, auto& dy, auto& n, auto& g) {
      add_to_sums(sums, n, g);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        dweight[p][j] += dy[j] * n[j];
        dbias[p][j] += dy[j];
      }
    });
    if (!row_sums) {
      cluster_sum(sums);
    } else if (part.cols > 0) {
      sums[0] = row_sums[2 * row];
      sums[1] = row_sums[2 * row + 1];
    }

    const A mean_g = norm.rms ? 0 : divide(sums[0], A(norm.cols));
    const A mean_gn = divide(sums[1], A(norm.cols));
    part.each(weights, [&](int p, auto&, auto& n, auto& g) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) g[j] = (g[j] - mean_g - n[j] * mean_gn) * part.invvar;
      Access::write(gradients.dx, part.offset, part.cols, p, g);
    });
  }

  if (!shares) return;
  const int64_t own = blockIdx.y * norm.cols + start;
  if (gradients.dweight.data) {
    write_shares<Access>(dweight, cols, buffer.shares, shares + own);
    shares += gridDim.y * norm.cols;
  }
  if (gradients.dbias.data) write_shares<Access>(dbias, cols, buffer.shares, shares + own);
}

template <class Access, int kPacks>
void launch_tiles(const Gpu& gpu, const ApexNorm& norm, const ApexNormGradients& gradients,
                  ApexWorkspace* workspace) {
  using A = typename Access::Arithmetic;
  const auto kernel = norm_backward<Access, kPacks>;
  const int64_t lanes =
      std::max<int64_t>(ceil_div(norm.cols, Access::kWidth * kPacks), Access::kLeastLanes);
  const int sharers =
      lanes <= kMostThreads ? 1 : cluster_for(gpu, kernel, lanes, kMostThreads, kThreads);
  const bool fits = sharers > 0;
  const int cluster = std::max(sharers, 1);
  const dim3 block = cluster > 1 ? cluster_block(gpu, lanes, cluster)
                                 : row_block(gpu, fits ? lanes : kThreads, kThreads);
  if constexpr (Access::kVectors && Access::kWidth == 8) {
    const bool in_one_block = lanes <= kMostThreads;
    if (in_one_block && piped::try_backward<Access, kPacks>(gpu, norm, gradients, block, workspace))
      return;
  }
  const int64_t tiles = fits ? cluster : ceil_div(lanes, block.x);
  const int64_t resident = gpu.resident_blocks(kernel, block, cluster);
  const int walkers = std::clamp<int64_t>(resident / tiles, 1, ceil_div(norm.rows, block.y));
  // Beyond this much in flight on a multiprocessor, the loads fill the bus on their own, and
  // prefetching only slows them. Threads that all wait at one barrier need more.
  const int multiprocessors = gpu.multiprocessors();
  const int64_t enough =
      (resident > multiprocessors && cluster == 1 ? 44 : 56) * 1024 * multiprocessors;
  const int64_t in_flight = walkers * block.y * norm.cols *
                            (size_of(gradients.dy.dtype) + size_of(gradients.saved.dtype));
  // In a cluster, a pack of 8 takes long enough that the bus would idle in any case.
  const bool prefetches = in_flight <= enough || (cluster > 1 && Access::kWidth == 8);

  const int64_t summers = norm.cols / Access::kWidth;
  if (Access::kVectors && tiles == 1 && has_few_rows(norm, gradients, summers, resident, block)) {
    return gpu.launch(kernel, dim3(1, walkers + summers), block, norm, gradients, nullptr, nullptr,
                      walkers, prefetches);
  }

  const int64_t share_count = count_wanted(gradients) * walkers * norm.cols;
  if (!reserve(workspace, (share_count + (fits ? 0 : 2 * norm.rows)) * sizeof(A))) return;
  A* shares = static_cast<A*>(workspace->data);
  A* row_sums = fits ? nullptr : shares + share_count;

  if (row_sums) gpu.launch(sum_rows<Access>, norm.rows, kMostThreads, norm, gradients, row_sums);
  gpu.launch(kernel, {dim3(tiles, walkers), cluster}, block, norm, gradients, row_sums, shares,
             walkers, prefetches);
  launch_sum(gpu, norm, gradients, shares, walkers);
}

// Of 3 and 4 packs a thread, chooses the count that leaves the fewest registers idle.
int packs_a_thread(const Gpu& gpu, int64_t packs) {
  if (packs <= 32) return 1;
  while (packs > 4 * kMostThreads) packs = ceil_div(packs, 2);
  int best = 4, least_room = INT32_MAX;
  for (int count : {3, 4}) {
    if (packs > count * kMostThreads) continue;
    const int room = count * round_lanes(gpu, ceil_div(packs, count));
    if (room < least_room) best = count, least_room = room;
  }
  return best;
}

template <class Access>
void launch_backward(const Gpu& gpu, const ApexNorm& norm, const ApexNormGradients& gradients,
                     ApexWorkspace* workspace) {
  if constexpr (Access::kVectors) {
    switch (packs_a_thread(gpu, norm.cols / Access::kWidth)) {
      case 1:
        return launch_tiles<Access, 1>(gpu, norm, gradients, workspace);
      case 3:
        return launch_tiles<Access, 3>(gpu, norm, gradients, workspace);
      default:
        return launch_tiles<Access, 4>(gpu, norm, gradients, workspace);
    }
  } else {
    if constexpr (sizeof(typename Access::Pack) == kVectorBytes) {
      // With two packs, a multiprocessor would hold a single block of few threads.
      const int64_t packs = ceil_div(norm.cols, Access::kWidth);
      if (2 * kThreads < packs && packs <= 3 * kThreads) {
        return launch_tiles<Access, 3>(gpu, norm, gradients, workspace);
      }
    }
    launch_tiles<Access, 2>(gpu, norm, gradients, workspace);
  }
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_norm_backward(ApexQueue queue, const ApexNorm* norm,
                           const ApexNormGradients* gradients, ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    if (staged::try_backward(gpu, *norm, *gradients, workspace)) return;
    with_access(
        norm->cols, {gradients->dy, gradients->saved, gradients->dx, norm->weight, norm->bias},
        [&](auto access) { launch_backward<decltype(access)>(gpu, *norm, *gradients, workspace); });
  });
}
