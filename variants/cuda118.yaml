# CUDA 11.8. docs/channel/variants.md describes the keys.
toolkit: [cuda118]
pytorch: ["2.1", "2.3", "2.5"]

# conda-forge has no nvcc 11. With cudart linked statically, nvcc 12.0's code installs beside
# cudatoolkit 11.8, but it needs a CUDA 12 driver.
cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.0"]
cuda_architectures: ["60-real;70-real;80-real;90"]

# The newest gcc that nvcc 12.0 accepts.
cxx_compiler_version: ["12"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
