# Apart from apex, because fairseq changes its arithmetic whenever fused_adam_cuda imports. It reads
# no variant key, so one build serves, and is tested with, every variant.
context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_APEX_FUSED_ADAM_CUDA", default="local") }}

package:
  name: apex-fused-adam-cuda
  version: ${{ version }}

source:
  - { path: ../../addons/apex-fused-adam-cuda, target_directory: addons/this, use_gitignore: false }
  - { path: ../../python/apex/__init__.py }
  - { path: ../../LICENSE }

build:
  noarch: python
  number: 0
  string: py_h${{ digest }}_0
  script:
    file: build.sh

requirements:
  host:
    - python 3.13.*
    - hatchling
    - pip
  run:
    - python >=3.9
  run_constraints:
    # It needs one of these two, which no requirement can say.
    - apex ==${{ version }}
    - apex-rocm ==${{ version }}
    # It may install the same import name.
    - nvidia-apex <0.0a0

tests:
  - requirements:
      run: [pytest]
    script:
      # Keeps pytest from adopting the configuration of a folder above this one.
      - touch pytest.ini
      - python -m pytest --pyargs fused_adam_cuda.tests --junitxml=junit.xml

about:
  summary: The module fused_adam_cuda, which switches fairseq to Apex's older Adam
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  audit:
    requires: [python]
