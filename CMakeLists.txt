cmake_minimum_required(VERSION 3.24)
project(lazygraph LANGUAGES CXX)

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
  target_compile_options(${target} PRIVATE ${host_options})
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

if(LAZYGRAPH_CUDA_HEADERS)
  add_library(emulated_driver MODULE tests/emulation/driver.cpp)
  configure_native(emulated_driver)
  target_include_directories(emulated_driver SYSTEM PRIVATE ${LAZYGRAPH_CUDA_HEADERS})
  target_compile_options(emulated_driver PRIVATE -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas)
endif()
