# A variant as a package, for a new environment. It has no files, so it costs no compile.
context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_APEX_PYTORCH", default="local") }}
  apex_digest: ${{ env.get("DIGEST_APEX", default="local") }}
  # Of the toolkits that the driver allows, solvers prefer the one that apex ranks first, and then
  # the newest PyTorch: 229210 for cuda129 with 2.10.
  rank: ${{ (toolkit[4:] | int) + (100 if toolkit[4:6] | int < 13 else 0) if toolkit[:4] == "cuda" else 0 }}
  release: ${{ pytorch | split(".") }}
  number: ${{ rank * 1000 + (release[0] | int) * 100 + (release[1] | int) }}

package:
  name: apex-pytorch
  version: ${{ version }}

build:
  skip: toolkit[:4] == "rocm"
  noarch: generic
  number: ${{ number }}
  string: ${{ toolkit }}_pytorch${{ pytorch | replace(".", "") }}_h${{ digest }}_${{ number }}

requirements:
  run:
    - apex ==${{ version }} ${{ toolkit }}_h${{ apex_digest }}_*
    # The flavour too: without it a solver may put CPU apex beside CUDA PyTorch.
    - pytorch ${{ pytorch }}.* ${{ toolkit }}*
    - if: toolkit[:4] == "cuda"
      then:
        # cudart is linked statically, and runs on any driver of its major version.
        - __cuda >=${{ (cuda_compiler_version | split("."))[0] }}

tests:
  - requirements:
      run: [pytest, hypothesis]
    script:
      # Keeps pytest from adopting the configuration of a folder above this one.
      - touch pytest.ini
      - tests=(apex.tests)
      # Under qemu the whole suite would take an hour.
      - test -z "${EMULATED:-}" || tests=(apex.tests.test_{smoke,adam_kernels,multi_tensor,focal_loss,fast_path::test_it_is_on_wherever_it_can_be})
      - python -m pytest --pyargs "${tests[@]}" --junitxml=junit.xml

about:
  summary: apex, and a PyTorch from conda-forge that it was tested beside
  license: BSD-3-Clause
