#include <algorithm>
#include <cstdint>

__global__ void saxpy(float a, const float* x, const float* y, float* out, int64_t n) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < n; i += step) {
    out[i] = a * x[i] + y[i];
  }
}

cudaError_t launch_saxpy(float a, const float* x, const float* y, float* out, int64_t n,
                         cudaStream_t stream) {
  saxpy<<<std::min<int64_t>(n / 256 + 1, 4096), 256, 0, stream>>>(a, x, y, out, n);
  return cudaGetLastError();
}
