# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_LIBAPEX", "local") %}
{% set backend = toolkit[:4] %}

package:
  name: libapex
  version: {{ version }}

source:
  - { path: ../../csrc/kernels, folder: csrc/kernels }
  - { path: ../../csrc/include, folder: csrc/include }
  - { path: ../common, folder: common }
  - { path: ../../LICENSE }

build:
  skip: {{ toolkit == "cpu" }}
  number: 0
  string: {{ toolkit }}_h{{ digest }}_0
  script_env:
    - GPU_BACKEND={{ backend }}
    {% if backend == "cuda" %}
    - GPU_ARCHITECTURES={{ cuda_architectures }}
    {% elif backend == "rocm" %}
    - GPU_ARCHITECTURES={{ hip_architectures }}
    - ROCM_VERSION={{ rocm_version }}
    {% endif %}
    - CCACHE_DIR
  error_overlinking: true
  ignore_run_exports:
    - cuda-version
    - libgcc
    - libgcc-ng
    - libstdcxx
    - libstdcxx-ng
    - arm-variant

requirements:
  build:
    - {{ compiler("cxx") }}
    - {{ stdlib("c") }}
    - ccache >=4.10
    - cmake >=3.27
    - ninja
    {% if backend == "cuda" %}
    - {{ compiler("cuda") }}
    {% elif backend == "rocm" %}
    - clangxx {{ hip_clang_version }}.*
    - clang-tools {{ hip_clang_version }}.*
    - lld {{ hip_clang_version }}.*
    - llvm-tools {{ hip_clang_version }}.*
    - rocm-device-libs {{ rocm_device_libs_version }}.*
    - {{ hip_headers }}
    {% endif %}

test:
  requires:
    - python
    {% if backend == "rocm" %}
    - hip-runtime-amd 6.*
    {% endif %}
  commands:
    - python -c "import ctypes, glob, sys; [ctypes.CDLL(hip, ctypes.RTLD_GLOBAL) for hip in glob.glob(sys.prefix + '/lib/libamdhip64.so.?')]; assert ctypes.CDLL(sys.prefix + '/lib/libapex.so.1').apex_abi_version() == 1"

about:
  summary: The GPU kernels of apex, behind a C ABI
  license: BSD-3-Clause
  license_file: LICENSE
