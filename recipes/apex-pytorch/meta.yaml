# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_APEX_PYTORCH", "local") %}
{% set apex_digest = environ.get("DIGEST_APEX", "local") %}
{% set rank = (toolkit[4:] | int) + (100 if toolkit[4:6] | int < 13 else 0) if toolkit[:4] == "cuda" else 0 %}
{% set release = (pytorch | default("0.0")).split(".") %}
{% set number = rank * 1000 + (release[0] | int) * 100 + (release[1] | int) %}

package:
  name: apex-pytorch
  version: {{ version }}

build:
  skip: {{ toolkit[:4] == "rocm" }}
  noarch: generic
  number: {{ number }}
  string: {{ toolkit }}_pytorch{{ pytorch | replace(".", "") }}_h{{ digest }}_{{ number }}

requirements:
  run:
    - apex =={{ version }} {{ toolkit }}_h{{ apex_digest }}_*
    - pytorch {{ pytorch }}.* {{ toolkit }}*
    {% if toolkit[:4] == "cuda" %}
    - __cuda >={{ cuda_compiler_version.split(".")[0] }}
    {% endif %}

test:
  requires:
    - pytest
    - hypothesis
  commands:
    - touch pytest.ini
    - tests=(apex.tests)
    - test -z "${EMULATED:-}" || tests=(apex.tests.test_{smoke,adam_kernels,multi_tensor,focal_loss,fast_path::test_it_is_on_wherever_it_can_be})
    - python -m pytest --pyargs "${tests[@]}" --junitxml=junit.xml

about:
  summary: apex, and a PyTorch from conda-forge that it was tested beside
  license: BSD-3-Clause
