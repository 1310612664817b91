# No GPU toolkit, on Arm. docs/channel/variants.md describes the keys.
toolkit: [cpu]
target_platform: [linux-aarch64]
pytorch: ["2.1", "2.2", "2.3", "2.4", "2.5", "2.6", "2.7", "2.8", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]

cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
