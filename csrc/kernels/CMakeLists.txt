cmake_minimum_required(VERSION 3.24)

# HIP_ARCHITECTURES builds the same sources for AMD GPUs, with clang as the C++ compiler. CMake's own
# HIP language would require a HIP runtime, and link it.
if(DEFINED HIP_ARCHITECTURES)
  set(platform hip)
  set(language CXX)
else()
  set(platform cuda)
  set(language CUDA)
endif()
project(libapex LANGUAGES ${language})

file(STRINGS ../include/apex/abi.h abi_line REGEX "define APEX_ABI_VERSION")
string(REGEX MATCH "[0-9]+$" abi_version "${abi_line}")

file(GLOB sources CONFIGURE_DEPENDS */*.cu)
list(FILTER sources EXCLUDE REGEX "/platform/[^/]*$")
list(APPEND sources platform/${platform}_failures.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE ${language})
add_library(apex SHARED ${sources})
target_include_directories(apex PRIVATE . ../include)
target_link_options(apex PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map")
# The library then loads beside any PyTorch, whichever C++ runtime that has brought.
target_link_options(apex PRIVATE -static-libstdc++ -static-libgcc)
set_target_properties(apex PROPERTIES
  SOVERSION ${abi_version}
  ${language}_STANDARD 17
  ${language}_VISIBILITY_PRESET hidden)

if(language STREQUAL CUDA)
  target_compile_options(apex PRIVATE -Wno-deprecated-gpu-targets -Xfatbin=-compress-all)
  # The library then needs only a driver, and runs beside a PyTorch of any CUDA version.
  set_target_properties(apex PROPERTIES CUDA_RUNTIME_LIBRARY Static)
else()
  # The runtime's symbols stay undefined, and apex's loader shows the library those of PyTorch's
  # runtime. Every runtime from HIP 6.0 on reads version 5 of the code objects.
  list(TRANSFORM HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE targets)
  target_compile_options(apex PRIVATE "SHELL:-x hip" ${targets} -mcode-object-version=5)
  list(JOIN HIP_ARCHITECTURES ", " architectures)
  target_compile_definitions(apex PRIVATE APEX_HIP_ARCHITECTURES="${architectures}")
endif()

install(TARGETS apex LIBRARY DESTINATION lib NAMELINK_SKIP)
