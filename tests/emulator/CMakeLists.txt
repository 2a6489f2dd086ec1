# The real .cu files, compiled as C++ against this folder's cuda/runtime.cuh and cuda/ptx.cuh.
set_source_files_properties(${CUDA_KERNELS} PROPERTIES LANGUAGE CXX)

add_library(emulator_shim STATIC scheduler.cpp)
target_include_directories(emulator_shim PUBLIC .)
target_include_directories(emulator_shim SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(emulator_shim PUBLIC common)
# Fibers switch stacks behind AddressSanitizer's back, so it watches the heap alone.
set(SANITIZE -fsanitize=address,alignment -fno-sanitize-recover=all)
target_compile_options(emulator_shim INTERFACE
  -O1 -g1 -fno-strict-aliasing ${SANITIZE} --param=asan-stack=0)
target_link_options(emulator_shim INTERFACE ${SANITIZE})

add_bindings(emulator_bindings ${CUDA_KERNELS})
add_library(emulator MODULE ${CUDA_KERNELS})
target_link_libraries(emulator PRIVATE emulator_shim emulator_bindings)
set_target_properties(emulator PROPERTIES PREFIX "")

# tests/test_emulator.py writes copies of kl.cu with a fault in them, which the emulator must catch.
set(MUTANT ${CMAKE_CURRENT_BINARY_DIR}/mutant.cpp)
set_source_files_properties(${MUTANT} PROPERTIES GENERATED ON)
add_bindings(mutant_bindings kl.cu)
add_library(mutant MODULE ${MUTANT})
target_link_libraries(mutant PRIVATE emulator_shim mutant_bindings)
set_target_properties(mutant PROPERTIES PREFIX "")
