# Each back end (a CPU tier, CUDA, the CUDA emulator) is one shared library: the bindings in
# csrc/ops linked with that back end's kernels. A process loads a single CPU tier, so the linker
# never gets to merge an AVX-512 copy of an inline function into code for older processors.
cmake_minimum_required(VERSION 3.26)
project(compresslib LANGUAGES CXX)

set(COMPRESSLIB_CUDA AUTO CACHE STRING "Build the CUDA library: AUTO, ON or OFF")
option(COMPRESSLIB_STRICT "Fail on compiler warnings and register spills" OFF)
set(LIBRARY_DIR ${PROJECT_SOURCE_DIR}/compresslib/_lib CACHE PATH "Where the libraries go")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# torch is imported first, so its libraries are already in the process.
set(CMAKE_SKIP_RPATH ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -W ignore -c "import torch; print(torch.__path__[0], end='')"
  OUTPUT_VARIABLE TORCH_DIR COMMAND_ERROR_IS_FATAL ANY)

add_library(common INTERFACE)
target_include_directories(common INTERFACE csrc)
target_compile_options(common INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wno-unknown-pragmas $<$<BOOL:${COMPRESSLIB_STRICT}>:-Werror>>)

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE ${TORCH_DIR}/include)
target_compile_definitions(torch INTERFACE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_directories(torch INTERFACE ${TORCH_DIR}/lib)
target_link_libraries(torch INTERFACE common torch_cpu)

# A kernel family is bound wherever it has kernels: csrc/cpu/kl.cpp brings in csrc/ops/kl.cpp.
function(add_bindings name)
  add_library(${name} OBJECT ${PROJECT_SOURCE_DIR}/csrc/ops/backend.cpp)
  foreach(kernel ${ARGN})
    cmake_path(GET kernel STEM family)
    if(EXISTS ${PROJECT_SOURCE_DIR}/csrc/ops/${family}.cpp)
      target_sources(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc/ops/${family}.cpp)
    endif()
  endforeach()
  target_link_libraries(${name} PUBLIC torch)
endfunction()

function(add_backend name bindings)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE ${bindings})
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${LIBRARY_DIR})
endfunction()

file(GLOB CPU_KERNELS CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB CUDA_KERNELS CONFIGURE_DEPENDS csrc/cuda/*.cu)

add_bindings(cpu_bindings ${CPU_KERNELS})
# A quicker way in for small calls. It needs Python's stable ABI, which free-threaded builds lack.
if(NOT Python_SOABI MATCHES "^cpython-[0-9]+t")
  target_sources(cpu_bindings PRIVATE csrc/ops/direct.cpp)
  target_include_directories(cpu_bindings SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_compile_definitions(cpu_bindings PRIVATE COMPRESSLIB_DIRECT)
endif()
add_backend(baseline cpu_bindings ${CPU_KERNELS})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_backend(avx2 cpu_bindings ${CPU_KERNELS})
  target_compile_options(avx2 PRIVATE -mavx2 -mfma -mf16c)
  add_backend(avx512 cpu_bindings ${CPU_KERNELS})
  target_compile_options(avx512 PRIVATE -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()

# The Huffman coder is a Python module. torch ships pybind11's headers, and it uses nothing else there.
function(add_coder name)
  Python_add_library(${name} MODULE ${ARGN}
    csrc/coding/module.cpp csrc/coding/encode.cpp csrc/coding/decode.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_link_libraries(${name} PRIVATE common)
endfunction()

add_coder(coding WITH_SOABI)
set_target_properties(coding PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${LIBRARY_DIR})
# For tests/fuzz.py.
add_coder(coding_sanitized)
set_target_properties(coding_sanitized PROPERTIES EXCLUDE_FROM_ALL ON)
set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(coding_sanitized PRIVATE ${SANITIZERS} -O1 -g -D_GLIBCXX_ASSERTIONS)
target_link_options(coding_sanitized PRIVATE ${SANITIZERS})

include(CheckLanguage)
check_language(CUDA)
set(NVCC_VERSION 0)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" NVCC_VERSION "${banner}")
endif()
set(BUILD_CUDA ${COMPRESSLIB_CUDA})
if(COMPRESSLIB_CUDA STREQUAL AUTO
    AND NOT (NVCC_VERSION VERSION_GREATER_EQUAL 12.4 AND EXISTS ${TORCH_DIR}/lib/libtorch_cuda.so))
  set(BUILD_CUDA OFF)
endif()
message(STATUS "compresslib: CUDA library ${BUILD_CUDA}, nvcc ${NVCC_VERSION}")

if(BUILD_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100-real 120)
    if(NVCC_VERSION VERSION_LESS 12.8)
      set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
    endif()
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  add_bindings(cuda_bindings ${CUDA_KERNELS})
  target_compile_definitions(cuda_bindings PRIVATE COMPRESSLIB_CUDA USE_CUDA)
  add_backend(cuda cuda_bindings ${CUDA_KERNELS})
  target_link_libraries(cuda PRIVATE torch_cuda)
  # Hopper's warpgroup instructions need its own target, whose code no later card can run.
  set(targets ${CMAKE_CUDA_ARCHITECTURES})
  list(TRANSFORM targets REPLACE "^90$" "90-virtual;90a-real")
  list(TRANSFORM targets REPLACE "^90-real$" "90a-real")
  set_target_properties(cuda PROPERTIES CUDA_ARCHITECTURES "${targets}")
  list(FILTER targets INCLUDE REGEX "^90a")
  target_compile_definitions(cuda PRIVATE COMPRESSLIB_SM90A=$<BOOL:${targets}>)
  target_compile_options(cuda PRIVATE --threads=0 --expt-relaxed-constexpr
    $<$<BOOL:${COMPRESSLIB_STRICT}>:-Werror=all-warnings -Xptxas=--warn-on-spills>)
  set_target_properties(cuda PROPERTIES LINKER_LANGUAGE CUDA)

  # The sdist has no tests.
  if(EXISTS ${PROJECT_SOURCE_DIR}/tests/emulator)
    add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
  endif()
else()
  file(REMOVE ${LIBRARY_DIR}/cuda.so)
endif()
