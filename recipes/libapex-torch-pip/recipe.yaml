# conda-forge has no ROCm PyTorch, so beside pip's the binding must not pull in conda's libtorch.
context:
  version: "0.1.0"
  digest: ${{ env.get("DIGEST_LIBAPEX_TORCH_PIP", default="local") }}
  binding_digest: ${{ env.get("DIGEST_LIBAPEX_TORCH", default="local") }}
  torch_tag: pytorch${{ pytorch | replace(".", "") }}

package:
  name: libapex-torch-pip
  version: ${{ version }}

source:
  - { path: ../../LICENSE }

build:
  skip: toolkit[:4] != "rocm"
  number: 0
  string: ${{ torch_tag }}_h${{ digest }}_0
  script:
    file: build.sh
  dynamic_linking:
    # The library is already relocated, and the audit checks what it needs.
    binary_relocation: false

requirements:
  build:
    - libapex-torch ==${{ version }} ${{ torch_tag }}_h${{ binding_digest }}_*
    # Or the solver may fetch gigabytes of CUDA libtorch, which installs without a driver.
    - libtorch ${{ pytorch }}.* cpu*
  run:
    - __glibc >=2.17,<3.0.a0
    - _openmp_mutex >=4.5
    - libgcc >=12
    - libstdcxx >=12
  run_constraints:
    # It installs the same file.
    - libapex-torch <0.0a0

about:
  summary: The PyTorch operators of apex, for a PyTorch installed by pip
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  audit:
    provided_by_host: [libc10.so, libtorch_cpu.so]
