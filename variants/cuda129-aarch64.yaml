# CUDA 12.9 on Arm servers. docs/channel/variants.md describes the keys.
toolkit: [cuda129]
target_platform: [linux-aarch64]
pytorch: ["2.7", "2.8", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.9"]
# A100, GH200, GB200 and GB300, and GB10, which runs the code for 120.
cuda_architectures: ["80-real;90-real;100-real;120"]

# The newest gcc that nvcc 12.9 accepts.
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
