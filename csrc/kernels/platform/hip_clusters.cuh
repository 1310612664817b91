// AMD's GPUs have no clusters. common/runtime.cu includes this.
#pragma once

#include "common/runtime.cuh"

namespace apex {

bool Gpu::runs_in_clusters(const void*) const { return false; }

int Gpu::resident_in_clusters(const void*, const Grid&, dim3) const { return 0; }

void Gpu::launch_clusters(const void*, const Grid&, dim3, void**) const {
  check(hipErrorNotSupported);
}

}  // namespace apex
