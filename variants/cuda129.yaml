# CUDA 12.9. docs/variants.md describes the keys.
toolkit: [cuda129]
pytorch: ["2.10"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.9"]
# Native code for each generation from Pascal on, since a driver cannot load PTX that is
# newer than itself. The last entry also carries PTX, for GPUs that come after it.
cuda_architectures: ["60-real;70-real;80-real;90-real;100-real;120"]

# The newest gcc that nvcc 12.9 accepts.
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
