context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_LIBAPEX", default="local") }}
  # A recipe is rendered even for a variant that it skips, whose file lacks the other keys.
  backend: ${{ toolkit[:4] }}
  architectures: ${{ cuda_architectures if backend == "cuda" else hip_architectures if backend == "rocm" else "" }}

package:
  name: libapex
  version: ${{ version }}

# .gitignore files are not consulted: a pip-installed copy of these sources may lie in an
# ignored folder.
source:
  - { path: ../../csrc/kernels, target_directory: csrc/kernels, use_gitignore: false }
  - { path: ../../csrc/include, target_directory: csrc/include, use_gitignore: false }
  - { path: ../common, target_directory: common, use_gitignore: false }
  - { path: ../../LICENSE }

build:
  skip: toolkit == "cpu"
  number: 0
  string: ${{ toolkit }}_h${{ digest }}_0
  script:
    file: build.sh
    env:
      GPU_BACKEND: ${{ backend }}
      GPU_ARCHITECTURES: ${{ architectures }}
      ROCM_VERSION: ${{ rocm_version if backend == "rocm" else "" }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
  dynamic_linking:
    overlinking_behavior: error

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - ccache >=4.10
    - cmake >=3.27
    - ninja
    - if: backend == "cuda"
      then:
        - ${{ compiler("cuda") }}
    - if: backend == "rocm"
      then:
        - clangxx ${{ hip_clang_version }}.*
        - clang-tools ${{ hip_clang_version }}.*
        - lld ${{ hip_clang_version }}.*
        - llvm-tools ${{ hip_clang_version }}.*
        - rocm-device-libs ${{ rocm_device_libs_version }}.*
        - ${{ hip_headers }}
  ignore_run_exports:
    by_name:
      # cudart and the C++ runtime are linked statically.
      - cuda-version
      - libgcc
      - libgcc-ng
      - libstdcxx
      - libstdcxx-ng
      # It tells CUDA's packages for servers from those for Jetson, and the library needs none.
      - arm-variant

tests:
  - requirements:
      run:
        - python
        # In place of PyTorch's runtime, one of the oldest major version that the library serves.
        - if: backend == "rocm"
          then:
            - hip-runtime-amd 6.*
    script:
      # Without a GPU nothing else would load the library.
      - python -c "import ctypes, glob, sys; [ctypes.CDLL(hip, ctypes.RTLD_GLOBAL) for hip in glob.glob(sys.prefix + '/lib/libamdhip64.so.?')]; assert ctypes.CDLL(sys.prefix + '/lib/libapex.so.1').apex_abi_version() == 1"

about:
  summary: The GPU kernels of apex, behind a C ABI
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  audit:
    gpu_code: ${{ architectures }}
    exports: ["apex_*"]
    # What the HIP library takes from the runtime that PyTorch has loaded; it links none. HIP 6 and 7
    # both have these, with the same types.
    imports:
      - __hipPopCallConfiguration
      - __hipRegisterFatBinary
      - __hipRegisterFunction
      - __hipUnregisterFatBinary
      - hipDeviceGetAttribute
      - hipExtMallocWithFlags
      - hipFree
      - hipFuncSetAttribute
      - hipGetDevicePropertiesR0600
      - hipGetErrorString
      - hipGetLastError
      - hipIpcGetMemHandle
      - hipIpcOpenMemHandle
      - hipLaunchKernel
      - hipMemsetAsync
      - hipOccupancyMaxActiveBlocksPerMultiprocessor
      - hipSetDevice
      - hipStreamSynchronize
    requires: [__glibc]
