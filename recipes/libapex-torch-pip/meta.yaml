# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = "0.1.0" %}
{% set digest = environ.get("DIGEST_LIBAPEX_TORCH_PIP", "local") %}
{% set binding_digest = environ.get("DIGEST_LIBAPEX_TORCH", "local") %}
{% set torch_tag = "pytorch" ~ pytorch | replace(".", "") %}

package:
  name: libapex-torch-pip
  version: {{ version }}

source:
  - { path: ../../LICENSE }

build:
  skip: {{ toolkit[:4] != "rocm" }}
  number: 0
  string: {{ torch_tag }}_h{{ digest }}_0
  binary_relocation: false
  # Otherwise the binding is installed where it counts as already packaged.
  merge_build_host: false

requirements:
  build:
    - libapex-torch =={{ version }} {{ torch_tag }}_h{{ binding_digest }}_*
    - libtorch {{ pytorch | default("0") }}.* cpu*
  run:
    - __glibc >=2.17,<3.0.a0
    - _openmp_mutex >=4.5
    - libgcc >=12
    - libstdcxx >=12
  run_constrained:
    - libapex-torch <0.0a0

about:
  summary: The PyTorch operators of apex, for a PyTorch installed by pip
  license: BSD-3-Clause
  license_file: LICENSE
