context:
  version: "0.1.0"
  digest: ${{ env.get("DIGEST_LIBAPEX_TORCH", default="local") }}

package:
  name: libapex-torch
  version: ${{ version }}

source:
  - { path: ../../csrc/torch, target_directory: csrc/torch, use_gitignore: false }
  - { path: ../../csrc/include, target_directory: csrc/include, use_gitignore: false }
  - { path: ../common, target_directory: common, use_gitignore: false }
  - { path: ../../LICENSE }

build:
  number: 0
  string: pytorch${{ pytorch | replace(".", "") }}_h${{ digest }}_0
  script:
    file: build.sh
    env:
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
  dynamic_linking:
    overlinking_behavior: error
    # The library names libgomp.so.1, which _openmp_mutex provides. The check follows that
    # link into whichever runtime PyTorch chose, and would have this package pin it.
    missing_dso_allowlist: ["**/libomp.so", "**/libgomp.so*"]

requirements:
  build:
    # Not compiler() and stdlib(): those follow the toolkit's variant file, and one build
    # serves every toolkit. gcc 11 is the oldest that compiles PyTorch's headers, so the
    # library asks the least of libstdc++.
    - gxx_${{ target_platform }} 11.*
    - sysroot_${{ target_platform }} 2.17.*
    - ccache >=4.10
    - cmake >=3.27
    - ninja
  host:
    # The CPU build is small and has every header needed. Its run export pins the minor
    # version and no flavour, so the result also installs beside a CUDA build.
    - libtorch ${{ pytorch }}.* cpu*
    - _openmp_mutex
  run:
    # gcc 11 exports these under their former names, which are now empty packages.
    - libgcc
    - libstdcxx

about:
  summary: The PyTorch operators of apex
  license: BSD-3-Clause
  license_file: LICENSE
