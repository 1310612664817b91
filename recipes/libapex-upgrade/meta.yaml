# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_LIBAPEX_UPGRADE", "local") %}
{% set number = 1 if history == "new" else 0 %}

package:
  name: libapex-upgrade
  version: {{ version }}

build:
  skip: {{ toolkit[:4] == "rocm" or (history == "upgraded" and target_platform != "linux-64") }}
  number: {{ number }}
  string: h{{ digest }}_{{ number }}

requirements:
  run:
    - pytorch  # [history == "upgraded"]
  run_constrained:
    - libapex-torch >=0.2  # [history == "new"]

about:
  summary: Empty. It keeps the PyTorch that apex 0.1 brought
  license: BSD-3-Clause
