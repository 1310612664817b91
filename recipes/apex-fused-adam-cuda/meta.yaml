# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_APEX_FUSED_ADAM_CUDA", "local") %}

package:
  name: apex-fused-adam-cuda
  version: {{ version }}

source:
  - { path: ../../addons/apex-fused-adam-cuda, folder: addons/this }
  - { path: ../../python/apex/__init__.py }
  - { path: ../../LICENSE }

build:
  noarch: python
  number: 0
  string: py_h{{ digest }}_0

requirements:
  host:
    - python 3.13.*
    - hatchling
    - pip
  run:
    - python >=3.9
  run_constrained:
    - apex =={{ version }}
    - apex-rocm =={{ version }}
    - nvidia-apex <0.0a0

test:
  requires:
    - pytest
  commands:
    - touch pytest.ini
    - python -m pytest --pyargs fused_adam_cuda.tests --junitxml=junit.xml

about:
  summary: The module fused_adam_cuda, which switches fairseq to Apex's older Adam
  license: BSD-3-Clause
  license_file: LICENSE
