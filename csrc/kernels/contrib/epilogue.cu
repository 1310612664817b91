// All that follows a convolution or a batch norm's statistics, in one pass. With dy as z, it is
// also the gradient of a batch norm's input.
#include "contrib/channels.cuh"

namespace apex::channels {
namespace {

template <int kCount>
struct alignas(kCount) Mask {
  uint32_t words[kCount / 4];
  APEX_DEVICE bool keeps(int j) const { return words[j / 4] & 0xffu << j % 4 * 8; }
};

template <>
struct Mask<1> {
  uint8_t byte;
  APEX_DEVICE bool keeps(int) const { return byte; }
};

template <class Run>
struct Inputs {
  Run x, z;
  Mask<Run::kCount> mask;
};

template <class Run>
__global__ void __launch_bounds__(kThreads, 2) epilogue(Walk walk, ApexEpilogue args, ApexArray y) {
  constexpr int kCount = Run::kCount;
  Walker<Run> walker(walk);
  float mean[kCount], scale[kCount], shift[kCount], z_scale[kCount];
  walker.gather(args.mean, 0, mean);
  walker.gather(args.scale, 1, scale);
  walker.gather(args.shift, 0, shift);
  walker.gather(args.z_scale, 1, z_scale);
  walker.template each<4>(
      [&](int64_t index) {
        Inputs<Run> in{Run::at(args.x, index)};
        if (args.z.data) in.z = Run::at(args.z, index);
        if (args.mask) in.mask = *reinterpret_cast<const Mask<kCount>*>(args.mask + index);
        return in;
      },
      [&](int64_t index, const Inputs<Run>& in) {
        float values[kCount], z[kCount];
        in.x.unpack(values);
#pragma unroll
        for (int j = 0; j < kCount; ++j) values[j] = (values[j] - mean[j]) * scale[j] + shift[j];
        if (args.z.data) {
          in.z.unpack(z);
#pragma unroll
          for (int j = 0; j < kCount; ++j) values[j] += z[j] * z_scale[j];
        }
        if (args.mask) {
#pragma unroll
          for (int j = 0; j < kCount; ++j) values[j] = in.mask.keeps(j) ? values[j] : 0;
        }
#pragma unroll
        for (int j = 0; j < kCount; ++j) values[j] = args.relu && values[j] < 0 ? 0 : values[j];
        Run::write(y, index, values);
      });
}

}  // namespace
}  // namespace apex::channels

int32_t apex_epilogue(ApexQueue queue, const ApexEpilogue* args, ApexArray y) {
  using namespace apex;
  using namespace apex::channels;
  return entry_point(queue, [&](const Gpu& gpu) {
    const bool aligned = is_aligned(args->mask, 8);
    with_run(args->shape, {args->x, args->z, y}, aligned, 4, [&](auto run, bool planes) {
      const auto kernel = epilogue<decltype(run)>;
      const int blocks = 4 * gpu.resident_blocks(kernel, kThreads);
      const Walk walk = plan(args->shape, decltype(run)::kCount, planes, blocks, kThreads);
      gpu.launch(kernel, walk.blocks(), walk.block(), walk, *args, y);
    });
  });
}
