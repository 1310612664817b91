# A ROCm variant as a package, by which a channel lists it and verify finds its tests. It has no
# files and brings no PyTorch, since conda-forge has none for ROCm. Under the name apex-pytorch,
# solvers would give it to users whose PyTorch no other build of that fits.
context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_APEX_ROCM_PYTORCH", default="local") }}
  apex_digest: ${{ env.get("DIGEST_APEX_ROCM", default="local") }}

package:
  name: apex-rocm-pytorch
  version: ${{ version }}

build:
  skip: toolkit[:4] != "rocm"
  noarch: generic
  number: 0
  string: ${{ toolkit }}_pytorch${{ pytorch | replace(".", "") }}_h${{ digest }}_0

requirements:
  run:
    - apex-rocm ==${{ version }} ${{ toolkit }}_h${{ apex_digest }}_*

tests:
  - requirements:
      # The GPU tests need pip's ROCm PyTorch, so they do not run here.
      run:
        - pytorch ${{ pytorch }}.* cpu*
        - pytest
        - hypothesis
    script:
      # Keeps pytest from adopting the configuration of a folder above this one.
      - touch pytest.ini
      - python -m pytest --pyargs apex.tests --junitxml=junit.xml

about:
  summary: The record that apex-rocm was tested beside a release of PyTorch
  license: BSD-3-Clause
