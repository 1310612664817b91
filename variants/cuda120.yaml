# CUDA 12.0, and environments pinned to 12.1 to 12.4. docs/channel/variants.md describes the keys.
toolkit: [cuda120]
pytorch: ["2.5"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.0"]
cuda_architectures: ["60-real;70-real;80-real;90"]

# The newest gcc that nvcc 12.0 accepts.
cxx_compiler_version: ["12"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
