cmake_minimum_required(VERSION 3.24)
project(libapex-cpu LANGUAGES CXX)

file(STRINGS ../include/apex/abi.h abi_line REGEX "define APEX_ABI_VERSION")
string(REGEX MATCH "[0-9]+$" abi_version "${abi_line}")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(../include)
add_compile_options(-Wall)
# Both libraries need only glibc, and show nothing of their C++ runtime to the process.
add_link_options(-static-libstdc++ -static-libgcc
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map")

file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp)
add_library(apex-cpu SHARED ${sources})
set_target_properties(apex-cpu PROPERTIES SOVERSION ${abi_version})
# These let the rules vectorise, and change no result. -fopenmp-simd links no OpenMP runtime.
target_compile_options(apex-cpu PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math)
# Without FMA, code for every instruction set rounds alike.
target_compile_options(apex-cpu PRIVATE -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12[.]")
  # It would copy the branches of Adagrad's bf16 loop, and then fail to vectorise that.
  target_compile_options(apex-cpu PRIVATE -fno-thread-jumps)
endif()

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
add_library(apex-binding MODULE ${sources})
target_compile_options(apex-binding PRIVATE -fno-exceptions -fno-plt)
set_target_properties(apex-binding PROPERTIES UNITY_BUILD ON)

install(TARGETS apex-cpu LIBRARY DESTINATION lib NAMELINK_SKIP)
install(TARGETS apex-binding LIBRARY DESTINATION lib)
