#include "runtime.cuh"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace apex {
namespace {

thread_local std::string last_error;

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string cuda_release(int version) {
  return "CUDA " + dotted(version / 1000, version % 1000 / 10);
}

std::string compiled_architectures() {
  std::string names;
  for (int architecture : {__CUDA_ARCH_LIST__}) {
    names += (names.empty() ? "" : ", ") + dotted(architecture / 100, architecture % 100 / 10);
  }
  return names;
}

std::string describe_missing_code(int device) {
  cudaDeviceProp gpu{};
  cudaGetDeviceProperties(&gpu, device);
  return "this build of apex has no code for the " + std::string(gpu.name) +
         " (compute capability " + dotted(gpu.major, gpu.minor) + "). It was built with " +
         cuda_release(CUDART_VERSION) + " for compute capabilities " + compiled_architectures() +
         ". Install a variant that covers this GPU, or add it to cuda_architectures in the "
         "variant file and build again.";
}

std::string describe_old_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return "this build of apex holds " + cuda_release(CUDART_VERSION) + " code, but " +
         (driver ? "the NVIDIA driver supports only " + cuda_release(driver)
                 : "no NVIDIA driver was found") +
         ". Update the driver, or install the variant for an older toolkit.";
}

std::string describe(cudaError_t status, int device) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return describe_missing_code(device);
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
      return describe_old_driver();
    default:
      return "CUDA error on GPU " + std::to_string(device) + ": " + cudaGetErrorString(status) +
             ". An earlier kernel may be the cause; CUDA_LAUNCH_BLOCKING=1 shows which.";
  }
}

}  // namespace

Gpu::Gpu(ApexQueue queue) : queue_(queue) { check(cudaSetDevice(queue.device)); }

int Gpu::multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }

int Gpu::wave() const { return attribute(cudaDevAttrWarpSize); }

int Gpu::resident_blocks(const void* kernel, int threads) const {
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0));
  return std::max(blocks, 1) * multiprocessors();
}

void Gpu::launch(const void* kernel, dim3 grid, dim3 block, void** arguments) const {
  check(cudaLaunchKernel(kernel, grid, block, arguments, 0, cudaStream_t(queue_.stream)));
}

int Gpu::attribute(cudaDeviceAttr which) const {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, queue_.device));
  return value;
}

void Gpu::check(cudaError_t status) const {
  if (status != cudaSuccess) throw std::runtime_error(describe(status, queue_.device));
}

int32_t fail(const char* message) {
  last_error = message;
  return 1;
}

}  // namespace apex

int32_t apex_abi_version() { return APEX_ABI_VERSION; }

const char* apex_last_error() { return apex::last_error.c_str(); }
