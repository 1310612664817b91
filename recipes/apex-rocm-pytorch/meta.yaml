# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_APEX_ROCM_PYTORCH", "local") %}
{% set apex_digest = environ.get("DIGEST_APEX_ROCM", "local") %}

package:
  name: apex-rocm-pytorch
  version: {{ version }}

build:
  skip: {{ toolkit[:4] != "rocm" }}
  noarch: generic
  number: 0
  string: {{ toolkit }}_pytorch{{ pytorch | replace(".", "") }}_h{{ digest }}_0

requirements:
  run:
    - apex-rocm =={{ version }} {{ toolkit }}_h{{ apex_digest }}_*

test:
  requires:
    - pytorch {{ pytorch }}.* cpu*
    - pytest
    - hypothesis
  commands:
    - touch pytest.ini
    - python -m pytest --pyargs apex.tests --junitxml=junit.xml

about:
  summary: The record that apex-rocm was tested beside a release of PyTorch
  license: BSD-3-Clause
