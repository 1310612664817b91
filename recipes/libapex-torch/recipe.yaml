# Empty. ../libapex-upgrade/recipe.yaml says what it is for.
context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_LIBAPEX_TORCH", default="local") }}

package:
  name: libapex-torch
  version: ${{ version }}

build:
  skip: toolkit[:4] == "rocm"
  number: 0
  string: h${{ digest }}_0

about:
  summary: Empty. apex 0.1 kept its PyTorch operators under this name
  license: BSD-3-Clause
