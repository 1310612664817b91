# Under the name apex, solvers would give this build to users who have no AMD GPU: no virtual
# package tells them apart.
context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_APEX_ROCM", default="local") }}
  kernels_digest: ${{ env.get("DIGEST_LIBAPEX", default="local") }}
  cpu_digest: ${{ env.get("DIGEST_LIBAPEX_CPU", default="local") }}
  # Solvers prefer the higher number, so the newest ROCm wins. Its build serves ROCm 6 too.
  number: ${{ rocm_version | replace(".", "") | int if toolkit[:4] == "rocm" else 0 }}
  # Environment files select ROCm 6.3's build by these, as in "apex-rocm=*=*_pytorch28_*".
  aliases: ${{ "_pytorch27_pytorch28_pytorch29" if toolkit == "rocm63" else "" }}
  rocm: ${{ rocm_version if toolkit[:4] == "rocm" else "" }}

package:
  name: apex-rocm
  version: ${{ version }}

source:
  - { path: ../../python, target_directory: python, use_gitignore: false }
  - { path: ../../tests/suite, target_directory: tests/suite, use_gitignore: false }
  - { path: ../../LICENSE }

build:
  skip: toolkit[:4] != "rocm"
  noarch: python
  number: ${{ number }}
  string: ${{ toolkit }}_h${{ digest }}${{ aliases }}_${{ number }}
  script:
    file: build.sh
    env:
      TOOLKIT: ${{ toolkit }}
      TOOLKIT_VERSION: ${{ rocm }}
      GPU_ARCHITECTURES: ${{ hip_architectures if toolkit[:4] == "rocm" else "" }}
      GLIBC: ${{ c_stdlib_version }}

requirements:
  host:
    - python 3.13.*
    - hatchling
    - pip
  run:
    - python >=3.9
    # The very builds that this one is tested with.
    - libapex ==${{ version }} ${{ toolkit }}_h${{ kernels_digest }}_*
    - libapex-cpu ==${{ version }} h${{ cpu_digest }}_*
  run_constraints:
    # These install the same import names.
    - apex <0.0a0
    - nvidia-apex <0.0a0

about:
  summary: Fused optimizers, layers and mixed precision for PyTorch on AMD GPUs
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  audit:
    requires: [python, libapex, libapex-cpu]
