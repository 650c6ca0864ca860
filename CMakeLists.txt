cmake_minimum_required(VERSION 3.25)
project(csakit VERSION 0.1.0 LANGUAGES CXX)

set(CSAKIT_CUDA AUTO CACHE STRING "Build the CUDA paths: ON, OFF, or AUTO where nvcc is found")
set(CSAKIT_PORTABLE_ARCHITECTURES release CACHE STRING "The portable CUDA path's: release, native or a list")
option(CSAKIT_TESTS "Build the C++ tests" OFF)
option(CSAKIT_SANITIZE "Check the CPU code with AddressSanitizer and UBSan" OFF)
option(CSAKIT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${CSAKIT_WERROR})

if(CSAKIT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g1>")
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/cuda.cmake)

string(REGEX MATCH "x86_64|AMD64" x86 "${CMAKE_SYSTEM_PROCESSOR}")

add_library(csakit_settings INTERFACE)
target_include_directories(csakit_settings INTERFACE include src)
target_compile_definitions(csakit_settings INTERFACE
  CSAKIT_WITH_CUDA=$<BOOL:${CMAKE_CUDA_COMPILER_LOADED}> CSAKIT_WITH_X86=$<BOOL:${x86}>)
# No contraction: one source then gives the same bits wherever it is inlined. Kernels ask for fused operations by name.
target_compile_options(csakit_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")

# A file's suffix says which back ends compile it: see src/core/dispatch.h.
file(GLOB common_sources CONFIGURE_DEPENDS src/*/*.cc)
file(GLOB cpu_sources CONFIGURE_DEPENDS src/*/*_cpu.cc)
list(REMOVE_ITEM common_sources ${cpu_sources})

add_library(csakit SHARED ${common_sources})
add_library(csakit::csakit ALIAS csakit)
target_include_directories(csakit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(csakit PUBLIC cxx_std_20)
target_link_libraries(csakit PRIVATE csakit_settings OpenMP::OpenMP_CXX)
target_link_options(csakit PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
# The half-precision conversions come from the static libgcc, because shared ones before GCC 12 lack them.
target_link_libraries(csakit PRIVATE $<$<CXX_COMPILER_ID:GNU>:gcc>)

# Add back ends lowest first. The linker keeps the first copy of an inline function, which every later one can run.
function(add_backend name target)
  add_library(csakit_${name} OBJECT ${ARGN})
  target_compile_definitions(csakit_${name} PRIVATE CSAKIT_TARGET=${target})
  target_link_libraries(csakit_${name} PRIVATE csakit_settings OpenMP::OpenMP_CXX)
  if(CSAKIT_SANITIZE)
    # With more optimisation, each unrolled kernel takes minutes to instrument.
    target_compile_options(csakit_${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
  endif()
  target_link_libraries(csakit PRIVATE csakit_${name})
endfunction()

add_backend(baseline kBaseline ${cpu_sources})
if(x86)
  add_backend(avx2 kAvx2 ${cpu_sources})
  target_compile_options(csakit_avx2 PRIVATE -march=x86-64-v3)
  add_backend(avx512 kAvx512 ${cpu_sources})
  target_compile_options(csakit_avx512 PRIVATE -march=x86-64-v4 -mprefer-vector-width=512)
endif()

if(CMAKE_CUDA_COMPILER_LOADED)
  file(GLOB sm80_sources CONFIGURE_DEPENDS src/*/*_gpu.cu src/*/*_sm80.cu)
  file(GLOB sm90_sources CONFIGURE_DEPENDS src/*/*_gpu.cu src/*/*_sm90.cu)
  add_backend(sm80 kSm80 ${sm80_sources})
  add_backend(sm90 kSm90 ${sm90_sources})
  set_target_properties(csakit_sm80 PROPERTIES CUDA_ARCHITECTURES "${portable_architectures}")
  target_compile_options(csakit_sm80 PRIVATE ${portable_options})
  set_target_properties(csakit_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_definitions(csakit_sm80 PRIVATE CSAKIT_HOPPER=0)
  target_compile_definitions(csakit_sm90 PRIVATE CSAKIT_HOPPER=1)
  target_include_directories(csakit_sm80 SYSTEM PRIVATE ${CSAKIT_CUTE_INCLUDE_DIR})
  target_include_directories(csakit_sm90 SYSTEM PRIVATE ${CSAKIT_CUTE_INCLUDE_DIR})
  target_link_libraries(csakit PRIVATE CUDA::cudart_static)
  list(JOIN portable_binaries , portable_binaries)
  list(JOIN portable_ptx , portable_ptx)
  set_property(SOURCE src/core/context.cc PROPERTY COMPILE_DEFINITIONS
    CSAKIT_PORTABLE_BINARIES=${portable_binaries} CSAKIT_PORTABLE_PTX=${portable_ptx})
endif()

if(SKBUILD)
  add_subdirectory(bindings)
else()
  include(cmake/package.cmake)
endif()

if(CSAKIT_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()
