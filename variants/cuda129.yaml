# CUDA 12.9. docs/channel/variants.md describes the keys.
toolkit: [cuda129]
pytorch: ["2.7", "2.8", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.9"]
cuda_architectures: ["60-real;70-real;80-real;90-real;100-real;120"]

# The newest gcc that nvcc 12.9 accepts.
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
