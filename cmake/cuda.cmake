# Enables CUDA as CSAKIT_CUDA asks, finds CuTe, and works out what the portable path is compiled for.
if(NOT CSAKIT_CUDA)
  return()
endif()

function(is_recent_nvcc result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE version ERROR_QUIET)
  if(NOT version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 13)
    message(STATUS "Passing over ${nvcc}: it is not nvcc 13 or later")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(CMAKE_CUDA_COMPILER nvcc
  HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin VALIDATOR is_recent_nvcc)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT CSAKIT_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "CSAKIT_CUDA is ON, but nvcc 13 was not found in CUDA_HOME, on the PATH or in /usr/local/cuda")
  endif()
  message(WARNING "nvcc 13 was not found: building the CPU paths only")
  return()
endif()

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  message(FATAL_ERROR "The CUDA paths need CMake 3.25.2 or later (pip install cmake); or pass -DCSAKIT_CUDA=OFF")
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
# An isolated build has the headers in a new temporary folder each time. Under a fixed name, ccache knows them again.
file(CREATE_LINK ${CSAKIT_CUTE_INCLUDE_DIR} ${PROJECT_BINARY_DIR}/cute SYMBOLIC)
set(CSAKIT_CUTE_INCLUDE_DIR ${PROJECT_BINARY_DIR}/cute)

# The portable path's architectures: `portable_architectures` and `portable_options` for the compiler, and the compute
# capabilities in `portable_binaries` and `portable_ptx` for the check of a GPU.
if(CSAKIT_PORTABLE_ARCHITECTURES STREQUAL "release")
  # Ada and Blackwell are assembled from one PTX, the one that ships. So a Hopper GPU can run and test their code.
  set(portable_architectures 80-real)
  set(portable_options "--generate-code=arch=compute_89,code=[compute_89,sm_89,sm_100,sm_120]")
  set(portable_binaries 80 89 100 120)
  set(portable_ptx 89)
else()
  set(portable_architectures ${CSAKIT_PORTABLE_ARCHITECTURES})
  if(portable_architectures STREQUAL "native")
    set(portable_architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  endif()
  if(NOT "${portable_architectures};" MATCHES "^(([89]|[1-9][0-9])[0-9](-real|-virtual)?;)+$")
    message(FATAL_ERROR "CSAKIT_PORTABLE_ARCHITECTURES must be release, native or a list such as 80-real;89, from 80 up, "
      "but gives '${portable_architectures}'")
  endif()
  foreach(architecture IN LISTS portable_architectures)
    string(REGEX MATCH "^[0-9]+" capability ${architecture})
    if(NOT architecture MATCHES "virtual")
      list(APPEND portable_binaries ${capability})
    endif()
    if(NOT architecture MATCHES "real")
      list(APPEND portable_ptx ${capability})
    endif()
  endforeach()
endif()
