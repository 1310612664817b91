context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_APEX", default="local") }}
  kernels_digest: ${{ env.get("DIGEST_LIBAPEX", default="local") }}
  cpu_digest: ${{ env.get("DIGEST_LIBAPEX_CPU", default="local") }}
  upgrade_digest: ${{ env.get("DIGEST_LIBAPEX_UPGRADE", default="local") }}
  # Solvers prefer the higher number. Any CUDA build serves the CPU too, so cpu has 0. cuda129 has
  # 229, the most, and cuda130 only 130: CUDA 13 needs driver 580, and lacks Pascal and Volta.
  number: ${{ (toolkit[4:] | int) + (100 if toolkit[4:6] | int < 13 else 0) if toolkit[:4] == "cuda" else 0 }}

package:
  name: apex
  version: ${{ version }}

source:
  - { path: ../../python, target_directory: python, use_gitignore: false }
  - { path: ../../tests/suite, target_directory: tests/suite, use_gitignore: false }
  - { path: ../../LICENSE }

build:
  skip: toolkit[:4] == "rocm"
  noarch: python
  number: ${{ number }}
  string: ${{ toolkit }}_h${{ digest }}_${{ number }}
  script:
    file: build.sh
    env:
      TOOLKIT: ${{ toolkit }}
      TOOLKIT_VERSION: ${{ cuda_compiler_version if toolkit[:4] == "cuda" else "" }}
      GPU_ARCHITECTURES: ${{ cuda_architectures if toolkit[:4] == "cuda" else "" }}
      GLIBC: ${{ c_stdlib_version }}

requirements:
  host:
    - python 3.13.*
    - hatchling
    - pip
  run:
    # No PyTorch, so that the user's stays as it is, and no __cuda, so that a login node gets the
    # build for the GPU nodes.
    - python >=3.9
    # The very builds that this one is tested with.
    - libapex-cpu ==${{ version }} h${{ cpu_digest }}_*
    - if: toolkit != "cpu"
      then:
        - libapex ==${{ version }} ${{ toolkit }}_h${{ kernels_digest }}_*
    # Both are empty. ../libapex-upgrade/recipe.yaml says how they keep an update from removing PyTorch.
    - libapex-torch
    - libapex-upgrade ==${{ version }} h${{ upgrade_digest }}_*
  run_constraints:
    # These install the same import names.
    - apex-rocm <0.0a0
    - nvidia-apex <0.0a0
    # conda first tries to keep all that is installed. Asked for a later release, it would keep a
    # GPU user's old libapex, and put this build beside it.
    - if: toolkit == "cpu"
      then: libapex ==${{ version }}

about:
  summary: Fused optimizers, layers and mixed precision for PyTorch
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  audit:
    requires: [python, libapex, libapex-cpu, libapex-torch, libapex-upgrade]
