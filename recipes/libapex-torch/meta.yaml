# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = "0.1.0" %}
{% set digest = environ.get("DIGEST_LIBAPEX_TORCH", "local") %}

package:
  name: libapex-torch
  version: {{ version }}

source:
  - { path: ../../csrc/torch, folder: csrc/torch }
  - { path: ../../csrc/include, folder: csrc/include }
  - { path: ../common, folder: common }
  - { path: ../../LICENSE }

build:
  number: 0
  string: pytorch{{ pytorch | replace(".", "") }}_h{{ digest }}_0
  script_env:
    - CCACHE_DIR
  error_overlinking: true
  missing_dso_whitelist:
    - "**/libomp.so"
    - "**/libgomp.so*"

requirements:
  build:
    - gxx_{{ target_platform }} 11.*
    - sysroot_{{ target_platform }} 2.17.*
    - ccache >=4.10
    - cmake >=3.27
    - ninja
  host:
    # boa first renders with no variant, and refuses the spec that this would leave.
    - libtorch {{ pytorch | default("0") }}.* cpu*
    - _openmp_mutex
  run:
    - libgcc
    - libstdcxx

about:
  summary: The PyTorch operators of apex
  license: BSD-3-Clause
  license_file: LICENSE
