# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_LIBAPEX_CPU", "local") %}

package:
  name: libapex-cpu
  version: {{ version }}

source:
  - { path: ../../csrc/host, folder: csrc/host }
  - { path: ../../csrc/include, folder: csrc/include }
  - { path: ../common, folder: common }
  - { path: ../../LICENSE }

build:
  number: 0
  string: h{{ digest }}_0
  script_env:
    - CCACHE_DIR
  error_overlinking: true
  ignore_run_exports:
    - libgcc
    - libgcc-ng
    - libstdcxx
    - libstdcxx-ng

requirements:
  build:
    - gxx_{{ target_platform }} {{ 11 if target_platform == "linux-64" else 14 }}.*
    - sysroot_{{ target_platform }} 2.17.*
    - ccache >=4.10
    - cmake >=3.27
    - ninja
  run:
    - __glibc >=2.17,<3.0.a0  # [target_platform != "linux-64"]

test:
  requires:
    - python
  commands:
    - python -c "import ctypes, sys; assert ctypes.CDLL(sys.prefix + '/lib/libapex-cpu.so.1').apex_abi_version() == 1"

about:
  summary: The CPU kernels of apex behind a C ABI, and its Python binding
  license: BSD-3-Clause
  license_file: LICENSE
