#include "common/runtime.cuh"

namespace apex {
namespace {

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

}  // namespace

std::string describe_failure(Status status, int device) {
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

}  // namespace apex
