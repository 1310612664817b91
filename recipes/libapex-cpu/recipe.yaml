context:
  version: ${{ (load_from_file("../../python/apex/__init__.py") | split('__version__ = "'))[1] | split('"') | first }}
  digest: ${{ env.get("DIGEST_LIBAPEX_CPU", default="local") }}

package:
  name: libapex-cpu
  version: ${{ version }}

source:
  - { path: ../../csrc/host, target_directory: csrc/host, use_gitignore: false }
  - { path: ../../csrc/include, target_directory: csrc/include, use_gitignore: false }
  - { path: ../common, target_directory: common, use_gitignore: false }
  - { path: ../../LICENSE }

build:
  number: 0
  string: h${{ digest }}_0
  script:
    file: build.sh
    env:
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
  dynamic_linking:
    overlinking_behavior: error

requirements:
  build:
    # Not compiler() and stdlib(): those follow the toolkit's variant file, and one build
    # serves every toolkit. gcc 11 is the oldest that the sources support. Not every
    # mirror has a cross-compiler that old.
    - gxx_${{ target_platform }} ${{ 11 if target_platform == "linux-64" else 14 }}.*
    - sysroot_${{ target_platform }} 2.17.*
    - ccache >=4.10
    - cmake >=3.27
    - ninja
  run:
    # Arm's sysroot of this release does not export it.
    - if: target_platform != "linux-64"
      then: __glibc >=2.17,<3.0.a0
  ignore_run_exports:
    by_name:
      # The C++ runtime is linked statically.
      - libgcc
      - libgcc-ng
      - libstdcxx
      - libstdcxx-ng

tests:
  - requirements:
      run: [python]
    script:
      # It loads in a process that has no PyTorch.
      - python -c "import ctypes, sys; assert ctypes.CDLL(sys.prefix + '/lib/libapex-cpu.so.1').apex_abi_version() == 1"

about:
  summary: The CPU kernels of apex behind a C ABI, and its Python binding
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  audit:
    exports: ["apex_*"]
    # The binding finds these in the interpreter.
    imports: ["Py*", "_Py*"]
    requires: [__glibc]
