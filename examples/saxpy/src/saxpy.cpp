// torch.ops.example.saxpy(a, x, y) is a * x + y.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#ifdef WITH_CUDA
#include <c10/cuda/CUDAGuard.h>

cudaError_t launch_saxpy(float, const float*, const float*, float*, int64_t, cudaStream_t);
#endif

static at::Tensor saxpy(double a, const at::Tensor& x, const at::Tensor& y) {
  TORCH_CHECK(x.sizes() == y.sizes() && x.device() == y.device(),
              "x and y must have the same shape and device");
#ifdef WITH_CUDA
  if (x.is_cuda()) {
    const c10::cuda::CUDAGuard guard(x.device());
    const at::Tensor xs = x.contiguous(), ys = y.contiguous(), out = x.new_empty(x.sizes());
    C10_CUDA_CHECK(launch_saxpy(a, xs.data_ptr<float>(), ys.data_ptr<float>(),
                                out.data_ptr<float>(), x.numel(),
                                c10::cuda::getCurrentCUDAStream()));
    return out;
  }
#endif
  return y.add(x, a);
}

TORCH_LIBRARY(example, library) { library.def("saxpy(float a, Tensor x, Tensor y) -> Tensor"); }
TORCH_LIBRARY_IMPL(example, CompositeExplicitAutograd, library) { library.impl("saxpy", saxpy); }
