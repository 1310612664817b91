context:
  version: "0.1.0"
  digest: ${{ env.get("DIGEST_LIBAPEX", default="local") }}
  # A recipe is rendered even for a variant that it skips, whose file lacks these keys.
  architectures: ${{ cuda_architectures if toolkit != "cpu" else "" }}
  cuda_major: ${{ (cuda_compiler_version | split("."))[0] if toolkit != "cpu" else 0 }}

package:
  name: libapex
  version: ${{ version }}

# .gitignore files are not consulted: a pip-installed copy of these sources may lie in an
# ignored folder.
source:
  - { path: ../../csrc/kernels, target_directory: csrc/kernels, use_gitignore: false }
  - { path: ../../csrc/include, target_directory: csrc/include, use_gitignore: false }
  - { path: ../common, target_directory: common, use_gitignore: false }
  - { path: ../../LICENSE }

build:
  skip: toolkit == "cpu"
  number: 0
  string: ${{ toolkit }}_h${{ digest }}_0
  script:
    file: build.sh
    env:
      CUDA_ARCHITECTURES: ${{ architectures }}
  dynamic_linking:
    overlinking_behavior: error

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ compiler("cuda") }}
    - ${{ stdlib("c") }}
    - cmake >=3.27
    - ninja
  run:
    # cudart is linked statically, and runs on any driver of its major version.
    - __cuda >=${{ cuda_major }}
  ignore_run_exports:
    by_name:
      # No toolkit library is loaded at run time, so the environment may hold any CUDA.
      - cuda-version

about:
  summary: The GPU kernels of apex, behind a C ABI
  license: BSD-3-Clause
  license_file: LICENSE
