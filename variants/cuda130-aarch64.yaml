# CUDA 13.0 on Arm servers. docs/channel/variants.md describes the keys.
toolkit: [cuda130]
target_platform: [linux-aarch64]
pytorch: ["2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["13.0"]
# A100, GH200, GB200 and GB300, Thor, and GB10, which runs the code for 120.
cuda_architectures: ["80-real;90-real;100-real;110-real;120"]

# The newest gcc that nvcc 13.0 accepts.
cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
