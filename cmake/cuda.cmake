# Enables CUDA as CSAKIT_CUDA asks, and finds CuTe.
if(NOT CSAKIT_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT CSAKIT_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "CSAKIT_CUDA is ON, but nvcc was not found")
  endif()
  message(STATUS "nvcc was not found: building the CPU paths only")
  return()
endif()

# The nvcc from PyPI searches lib64 but ships lib.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH cuda_bin)
string(APPEND CMAKE_CUDA_FLAGS " -L${cuda_bin}/../lib")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_ARCHITECTURES 80)
enable_language(CUDA)
find_package(CUDAToolkit 13 REQUIRED)

if(NOT CSAKIT_CUTE_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "from importlib.metadata import distribution as d; print(d('nvidia-cutlass').locate_file('cutlass_library/source/include'))"
    OUTPUT_VARIABLE CSAKIT_CUTE_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
