# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_APEX", "local") %}
{% set kernels_digest = environ.get("DIGEST_LIBAPEX", "local") %}
{% set cpu_digest = environ.get("DIGEST_LIBAPEX_CPU", "local") %}
{% set upgrade_digest = environ.get("DIGEST_LIBAPEX_UPGRADE", "local") %}
{% set number = (toolkit[4:] | int) + (100 if toolkit[4:6] | int < 13 else 0) if toolkit[:4] == "cuda" else 0 %}

package:
  name: apex
  version: {{ version }}

source:
  - { path: ../../python, folder: python }
  - { path: ../../tests/suite, folder: tests/suite }
  - { path: ../../LICENSE }

build:
  skip: {{ toolkit[:4] == "rocm" }}
  noarch: python
  number: {{ number }}
  string: {{ toolkit }}_h{{ digest }}_{{ number }}
  script_env:
    - TOOLKIT={{ toolkit }}
    {% if toolkit[:4] == "cuda" %}
    - TOOLKIT_VERSION={{ cuda_compiler_version }}
    - GPU_ARCHITECTURES={{ cuda_architectures }}
    {% endif %}
    - GLIBC={{ c_stdlib_version }}

requirements:
  host:
    - python 3.13.*
    - hatchling
    - pip
  run:
    - python >=3.9
    - libapex-cpu =={{ version }} h{{ cpu_digest }}_*
    {% if toolkit != "cpu" %}
    - libapex =={{ version }} {{ toolkit }}_h{{ kernels_digest }}_*
    {% endif %}
    - libapex-torch
    - libapex-upgrade =={{ version }} h{{ upgrade_digest }}_*
  run_constrained:
    - apex-rocm <0.0a0
    - nvidia-apex <0.0a0
    - libapex =={{ version }}  # [toolkit == "cpu"]

about:
  summary: Fused optimizers, layers and mixed precision for PyTorch
  license: BSD-3-Clause
  license_file: LICENSE
