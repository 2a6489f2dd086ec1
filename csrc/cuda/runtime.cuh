// Launching, and facts about the card. tests/emulator replaces this header and ptx.cuh, so kernels
// use neither <<<>>> nor __shared__ nor the CUDA runtime directly.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "cuda/geometry.cuh"

namespace compresslib {

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("compresslib CUDA kernel: ") + cudaGetErrorString(status));
  }
}

inline const Card& card(const Context& context) {
  static const std::vector<Card> cards = [] {
    int count;
    check_cuda(cudaGetDeviceCount(&count));
    std::vector<Card> found;
    for (int device = 0; device < count; ++device) {
      const auto read = [device](cudaDeviceAttr attribute) {
        int value;
        check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
        return value;
      };
      found.push_back(
          {read(cudaDevAttrComputeCapabilityMajor) * 10 + read(cudaDevAttrComputeCapabilityMinor),
           read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
    }
    return found;
  }();
  return cards[context.device];
}

// Does nothing on an empty grid.
template <class... Parameters>
void launch(Context& context, void (*kernel)(Parameters...), const Geometry& geometry,
            std::type_identity_t<Parameters>... arguments) {
  if (geometry.empty()) return;
  if (geometry.shared_bytes > 48 * 1024) {
    // Always the card's limit, so that two host threads cannot lower it for each other.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    card(context).shared_bytes));
  }
  kernel<<<geometry.grid, geometry.threads, geometry.shared_bytes,
           static_cast<cudaStream_t>(context.stream)>>>(arguments...);
  check_cuda(cudaGetLastError());
}

inline void fill_bytes(Context& context, void* data, int value, int64_t bytes) {
  check_cuda(cudaMemsetAsync(data, value, bytes, static_cast<cudaStream_t>(context.stream)));
}

// The block's Geometry::shared_bytes of shared memory.
template <class T>
__device__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

}  // namespace compresslib
