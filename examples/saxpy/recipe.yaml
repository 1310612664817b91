context:
  digest: ${{ env.get("DIGEST_SAXPY", default="local") }}
  is_cuda: ${{ toolkit[:4] == "cuda" }}
  # Solvers prefer the higher number, so the CUDA build wins wherever a driver allows it.
  number: ${{ 200 if is_cuda else 0 }}

package:
  name: saxpy
  version: "1.0"

source:
  - { path: src, use_gitignore: false }

build:
  skip: toolkit[:4] == "rocm"
  number: ${{ number }}
  string: ${{ toolkit }}_pytorch${{ pytorch | replace(".", "") }}_h${{ digest }}_${{ number }}
  script:
    file: build.sh
    env:
      GPU_CODE: ${{ cuda_architectures if is_cuda else "" }}

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake >=3.27
    - ninja
    - if: is_cuda
      then: ${{ compiler("cuda") }}
  host:
    - libtorch ${{ pytorch }}.* ${{ toolkit }}*
  run:
    - pytorch ${{ pytorch }}.* ${{ toolkit }}*

tests:
  - script:
      - python "$PREFIX/share/saxpy/check.py"

extra:
  audit:
    gpu_code: ${{ cuda_architectures if is_cuda else "" }}
