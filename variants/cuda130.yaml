# CUDA 13.0, which starts at Turing. docs/channel/variants.md describes the keys.
toolkit: [cuda130]
pytorch: ["2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["13.0"]
cuda_architectures: ["75-real;80-real;90-real;100-real;120"]

# The newest gcc that nvcc 13.0 accepts.
cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
