cmake_minimum_required(VERSION 3.27)
project(saxpy CXX)

add_library(saxpy SHARED saxpy.cpp)
set_target_properties(saxpy PROPERTIES CXX_STANDARD 20)
target_link_libraries(saxpy PRIVATE c10 torch_cpu)

if(CMAKE_CUDA_ARCHITECTURES)
  enable_language(CUDA)
  target_sources(saxpy PRIVATE kernel.cu)
  target_compile_definitions(saxpy PRIVATE WITH_CUDA)
  target_include_directories(saxpy PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(saxpy PRIVATE c10_cuda)
endif()

install(TARGETS saxpy DESTINATION lib)
install(FILES check.py DESTINATION share/saxpy)
