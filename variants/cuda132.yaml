# CUDA 13.2, which starts at Turing. docs/channel/variants.md describes the keys.
toolkit: [cuda132]
pytorch: ["2.12", "2.13", "2.14", "2.15", "2.16"]

cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["13.2"]
# Code also runs on the later minors of its major, so 100 serves the B300 (10.3) and 120 the GB10
# (12.1). The kernels use nothing that only those have.
cuda_architectures: ["75-real;80-real;90-real;100-real;120"]

# The newest gcc that nvcc 13.2 accepts.
cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
