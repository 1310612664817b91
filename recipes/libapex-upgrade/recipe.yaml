# apex 0.1 brought PyTorch, and `conda update apex` removes what only the old apex required. To keep
# it there, and to require it nowhere else, apex needs this package and any libapex-torch:
# - A new install takes the empty libapex-torch, and build 1 of this.
# - An update keeps libapex-torch 0.1, since solvers prefer what is installed. That rules out build
#   1, and build 0 holds PyTorch as it is.
# The solver must choose libapex-torch first, and goes by the order of the index. So neither package
# is noarch, and this name sorts after that one.
context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_LIBAPEX_UPGRADE", default="local") }}
  number: ${{ 1 if history == "new" else 0 }}

package:
  name: libapex-upgrade
  version: ${{ version }}

build:
  # apex 0.1 was for x86-64 alone.
  skip: toolkit[:4] == "rocm" or (history == "upgraded" and target_platform != "linux-64")
  number: ${{ number }}
  string: h${{ digest }}_${{ number }}

requirements:
  run:
    - if: history == "upgraded"
      then: pytorch
  run_constraints:
    - if: history == "new"
      then: libapex-torch >=0.2

about:
  summary: Empty. It keeps the PyTorch that apex 0.1 brought
  license: BSD-3-Clause
