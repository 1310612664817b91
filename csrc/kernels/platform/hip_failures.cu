#include "common/runtime.cuh"

namespace apex {

std::string describe_failure(Status status, int device) {
  hipDeviceProp_t gpu{};
  switch (status) {
    case hipErrorNoBinaryForGpu:
    case hipErrorInvalidDeviceFunction:
      (void)hipGetDeviceProperties(&gpu, device);
      return "this build of apex has no code for the " + std::string(gpu.name) + " (" +
             gpu.gcnArchName +
             "). It was built for " APEX_HIP_ARCHITECTURES
             ". Add this GPU to hip_architectures in the variant file and build again.";
    case hipErrorNoDevice:
    case hipErrorInsufficientDriver:
      return "this build of apex holds ROCm code, but found no AMD GPU with a driver that runs it. "
             "Check that /dev/kfd exists and that you may open it.";
    default:
      return "HIP error on GPU " + std::to_string(device) + ": " + hipGetErrorString(status) +
             ". An earlier kernel may be the cause; AMD_SERIALIZE_KERNEL=3 shows which.";
  }
}

}  // namespace apex
