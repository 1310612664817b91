// Each chunk leaves its sum of squares. One more block for each wanted norm adds up a range of
// those, in double and without atomics.
#include "apex/rules/l2norm.h"
#include "multi_tensor.cuh"

namespace apex {
namespace {

// Range i of the partial sums runs from bounds[i] to bounds[i + 1].
template <int kCapacity>
struct Ranges {
  int64_t bounds[kCapacity + 1];
};

template <int kCapacity>
__global__ void finish_norms(const Ranges<kCapacity> ranges, const float* partials, float* norms,
                             int32_t* flag) {
  const int64_t end = ranges.bounds[blockIdx.x + 1];
  double sum = 0;
#pragma unroll 8
  for (int64_t i = ranges.bounds[blockIdx.x] + threadIdx.x; i < end; i += blockDim.x) {
    sum += partials[i];
  }
  sum = LaneSum<double>()(sum);
  if (threadIdx.x == 0) norms[blockIdx.x] = norm_of(sum, flag);
}

void finish_each(const Gpu& gpu, const ApexTensorLists& lists, const ApexL2Norm& args,
                 const float* partials) {
  constexpr int kCapacity = 500;
  Ranges<kCapacity> ranges{};
  for (int64_t first = 0; first < lists.slots; first += kCapacity) {
    const int count = std::min<int64_t>(kCapacity, lists.slots - first);
    for (int i = 0; i < count; ++i) {
      ranges.bounds[i + 1] = ranges.bounds[i] + partials_of<SquareRule>(lists.sizes[first + i]);
    }
    gpu.launch(finish_norms<kCapacity>, count, 256, ranges, partials, args.each + first, args.flag);
    ranges.bounds[0] = ranges.bounds[count];
  }
}

}  // namespace
}  // namespace apex

using namespace apex;

int32_t apex_l2norm(ApexQueue queue, const ApexTensorLists* lists, const ApexL2Norm* args,
                    ApexWorkspace* workspace) {
  return entry_point(queue, [&](const Gpu& gpu) {
    int64_t count = 0;
    for (int64_t i = 0; i < lists->slots; ++i) count += partials_of<SquareRule>(lists->sizes[i]);
    if (!reserve(workspace, count * sizeof(float))) return;
    float* partials = static_cast<float*>(workspace->data);

    launch_rule<Dtypes<APEX_F32>, Dtypes<APEX_F16>, Dtypes<APEX_BF16>>(gpu, *lists, SquareRule{},
                                                                       partials);
    gpu.launch(finish_norms<1>, 1, 1024, {{0, count}}, partials, args->total, args->flag);
    if (args->each) finish_each(gpu, *lists, *args, partials);
  });
}
