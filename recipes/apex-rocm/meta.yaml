# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_APEX_ROCM", "local") %}
{% set kernels_digest = environ.get("DIGEST_LIBAPEX", "local") %}
{% set cpu_digest = environ.get("DIGEST_LIBAPEX_CPU", "local") %}
{% set number = rocm_version | string | replace(".", "") | int if toolkit[:4] == "rocm" else 0 %}
{% set aliases = "_pytorch27_pytorch28_pytorch29" if toolkit == "rocm63" else "" %}

package:
  name: apex-rocm
  version: {{ version }}

source:
  - { path: ../../python, folder: python }
  - { path: ../../tests/suite, folder: tests/suite }
  - { path: ../../LICENSE }

build:
  skip: {{ toolkit[:4] != "rocm" }}
  noarch: python
  number: {{ number }}
  string: {{ toolkit }}_h{{ digest }}{{ aliases }}_{{ number }}
  script_env:
    - TOOLKIT={{ toolkit }}
    {% if toolkit[:4] == "rocm" %}
    - TOOLKIT_VERSION={{ rocm_version }}
    - GPU_ARCHITECTURES={{ hip_architectures }}
    {% endif %}
    - GLIBC={{ c_stdlib_version }}

requirements:
  host:
    - python 3.13.*
    - hatchling
    - pip
  run:
    - python >=3.9
    - libapex =={{ version }} {{ toolkit }}_h{{ kernels_digest }}_*
    - libapex-cpu =={{ version }} h{{ cpu_digest }}_*
  run_constrained:
    - apex <0.0a0
    - nvidia-apex <0.0a0

about:
  summary: Fused optimizers, layers and mixed precision for PyTorch on AMD GPUs
  license: BSD-3-Clause
  license_file: LICENSE
