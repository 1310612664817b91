# ROCm 6.3, for the PyTorch wheels built on it. docs/channel/variants.md describes the keys.
toolkit: [rocm63]
pytorch: ["2.7", "2.8", "2.9"]

rocm_version: ["6.3"]
hip_architectures: ["gfx90a;gfx942;gfx1100"]
hip_clang_version: ["19"]
# The release that goes with clang 19.
rocm_device_libs_version: ["6.4.3"]
# The package that brings HIP's headers. Write "hip-devel 6.3.*" if your channel has it; not every
# mirror does. This triton carries those of HIP 6.2.
hip_headers: ["triton 3.3.0.*"]

# clang takes the C++ library from this gcc.
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
