# No GPU toolkit. docs/variants.md describes the keys.
toolkit: [cpu]
pytorch: ["2.10"]

cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.17"]
