# CUDA 12.6. docs/channel/variants.md describes the keys.
toolkit: [cuda126]
pytorch: ["2.5", "2.6", "2.7"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.6"]
cuda_architectures: ["60-real;70-real;80-real;90"]

# The newest gcc that nvcc 12.6 accepts.
cxx_compiler_version: ["13"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
