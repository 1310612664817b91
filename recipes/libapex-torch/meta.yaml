# recipe.yaml for conda-build and boa. The reasons for its pins are given there.
{% set version = load_file_regex(load_file="../../python/apex/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set digest = environ.get("DIGEST_LIBAPEX_TORCH", "local") %}

package:
  name: libapex-torch
  version: {{ version }}

build:
  skip: {{ toolkit[:4] == "rocm" }}
  number: 0
  string: h{{ digest }}_0

about:
  summary: Empty. apex 0.1 kept its PyTorch operators under this name
  license: BSD-3-Clause
