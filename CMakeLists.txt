cmake_minimum_required(VERSION 3.24)
project(lazygraph LANGUAGES CXX)

set(LAZYGRAPH_CUDA AUTO CACHE STRING "Whether nvcc builds the kernels in: ON, OFF, or AUTO (where it is found)")
set(LAZYGRAPH_CUDA_HEADERS "" CACHE PATH "The folder of cuda.h, to build the tests' stand-in for the driver")
set(LAZYGRAPH_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# A fused multiply-add rounds differently, and every back end must decide each pair alike.
set(host_options -Wall -Wextra -ffp-contract=off -fno-math-errno)
if(LAZYGRAPH_SANITIZE)
  list(APPEND host_options -fsanitize=${LAZYGRAPH_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${LAZYGRAPH_SANITIZE})
endif()

function(configure_native target)
  target_include_directories(${target} PRIVATE csrc)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endfunction()

function(add_extension name)
  nanobind_add_module(${name} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN lazygraph ${ARGN})
  configure_native(${name})
endfunction()

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp csrc/cpu/simd/*.cpp)
add_extension(_cpu ${cpu_sources})
target_link_libraries(_cpu PRIVATE Threads::Threads)

# Only the inner loops are compiled for AVX2, and they run only where the processor has it.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(avx2_kernels OBJECT csrc/cpu/simd/kernels.cpp csrc/cpu/simd/expansions.cpp csrc/cpu/simd/gates.cpp)
  configure_native(avx2_kernels)
  target_compile_options(avx2_kernels PRIVATE -mavx2 -mfma -mpopcnt)
  target_compile_definitions(avx2_kernels PUBLIC LG_HAS_AVX2)
  target_link_libraries(_cpu PRIVATE avx2_kernels)
endif()

# This module holds the sources of the CUDA kernels, to be compiled where they run. It needs no toolkit.
file(GLOB cuda_host_sources CONFIGURE_DEPENDS csrc/cuda/host/*.cpp)
add_extension(_cuda ${cuda_host_sources})
target_include_directories(_cuda PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})

file(GLOB kernel_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc
  csrc/geometry/*.hpp csrc/cuda/*.hpp csrc/cuda/kernels/*.cu csrc/cuda/kernels/*.cuh)
foreach(name IN LISTS kernel_sources)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/${name})
  file(READ csrc/${name} text)
  string(APPEND embedded "sources[\"${name}\"] = R\"source(${text})source\";\n")
endforeach()
file(CONFIGURE OUTPUT kernel_sources.inc CONTENT "@embedded@" @ONLY)

string(TOUPPER "${LAZYGRAPH_CUDA}" LAZYGRAPH_CUDA)
if(NOT LAZYGRAPH_CUDA MATCHES "^(AUTO|ON|OFF|YES|NO|TRUE|FALSE|1|0)$")
  message(FATAL_ERROR "LAZYGRAPH_CUDA is '${LAZYGRAPH_CUDA}', but must be ON, OFF or AUTO.")
endif()
if(LAZYGRAPH_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_version)
  endif()
  if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    set(LAZYGRAPH_CUDA ON)
  else()
    message(STATUS "No working nvcc of CUDA 12 or later: the kernels will be compiled when first used")
    set(LAZYGRAPH_CUDA OFF)
  endif()
endif()

if(LAZYGRAPH_CUDA)
  # Machine code for Turing, Ampere and Hopper, and PTX for whatever follows. CUDAARCHS overrides it.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  # The static runtime loads the driver only when it is first used, so the module imports without one.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  add_library(prebuilt_kernels OBJECT csrc/cuda/host/prebuilt.cu)
  configure_native(prebuilt_kernels)
  set_target_properties(prebuilt_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(prebuilt_kernels PRIVATE --fmad=false)
  target_compile_definitions(prebuilt_kernels PUBLIC LG_PREBUILT)
  target_link_libraries(_cuda PRIVATE prebuilt_kernels)
endif()

if(LAZYGRAPH_CUDA_HEADERS)
  add_library(emulated_driver MODULE tests/emulation/driver.cpp)
  configure_native(emulated_driver)
  target_include_directories(emulated_driver SYSTEM PRIVATE ${LAZYGRAPH_CUDA_HEADERS})
  target_compile_options(emulated_driver PRIVATE -fno-strict-aliasing -fcf-protection=none)
endif()
