// The part of Gpu that only CUDA has. common/runtime.cu includes it.
#pragma once

#include "common/runtime.cuh"

namespace apex {
namespace {

struct ClusterLaunch : cudaLaunchConfig_t {
  cudaLaunchAttribute attribute{};

  ClusterLaunch(const Grid& grid, dim3 block, void* on)
      : cudaLaunchConfig_t{grid.blocks, block, size_t(grid.shared_bytes)} {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
    stream = cudaStream_t(on);
    attrs = &attribute;
    numAttrs = 1;
  }
};

}  // namespace

bool Gpu::runs_in_clusters(const void* kernel) const {
  // A GPU that has clusters may be running code that was compiled for one that has none.
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, kernel));
  return code.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch);
}

int Gpu::resident_in_clusters(const void* kernel, const Grid& grid, dim3 block) const {
  const ClusterLaunch launch(grid, block, queue_.stream);
  int clusters = 0;
  const Status status = cudaOccupancyMaxActiveClusters(&clusters, kernel, &launch);
  // A device refuses a size that it can never hold.
  if (status == cudaErrorInvalidClusterSize) return 0;
  check(status);
  return clusters * grid.cluster;
}

void Gpu::launch_clusters(const void* kernel, const Grid& grid, dim3 block,
                          void** arguments) const {
  const ClusterLaunch launch(grid, block, queue_.stream);
  check(cudaLaunchKernelExC(&launch, kernel, arguments));
}

}  // namespace apex
