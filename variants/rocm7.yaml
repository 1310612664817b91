# HIP 7, which ROCm 7 and ROCm 10 have. docs/channel/variants.md describes the keys.
toolkit: [rocm7]
pytorch: ["2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]

rocm_version: ["7.1"]
hip_architectures: ["gfx90a;gfx942;gfx950;gfx1100;gfx1201"]
hip_clang_version: ["21"]
# Not every mirror has those of ROCm 7. These know the same GPUs, and clang 21 reads them.
rocm_device_libs_version: ["6.4.3"]
# The package that brings HIP's headers. Write "hip-devel 7.1.*" if your channel has it; not every
# mirror does. This triton carries those of HIP 7.1.
hip_headers: ["triton 3.6.0.*"]

# clang takes the C++ library from this gcc.
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
