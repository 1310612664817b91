cmake_minimum_required(VERSION 3.24)
project(libapex LANGUAGES CUDA)

file(STRINGS ../include/apex/abi.h abi_line REGEX "define APEX_ABI_VERSION")
string(REGEX MATCH "[0-9]+$" abi_version "${abi_line}")

file(GLOB sources CONFIGURE_DEPENDS *.cu)
add_library(apex SHARED ${sources})
target_include_directories(apex PRIVATE ../include)
target_compile_features(apex PRIVATE cuda_std_17)
target_compile_options(apex PRIVATE -Wno-deprecated-gpu-targets -Xfatbin=-compress-all)
target_link_options(apex PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map")
set_target_properties(apex PROPERTIES
  SOVERSION ${abi_version}
  # The library then needs only a driver, and runs beside a PyTorch of any CUDA version.
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden)

install(TARGETS apex LIBRARY DESTINATION lib NAMELINK_SKIP)
