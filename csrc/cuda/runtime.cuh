// Launching, and facts about the card. tests/emulator replaces this header and ptx.cuh, so kernels
// use neither <<<>>> nor __shared__ nor the CUDA runtime directly.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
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

// A card runs the newest code that is not newer than itself, and has only that code's instructions.
constexpr int running_architecture(int of_card) {
  int newest = 0;
  for (int compiled : {__CUDA_ARCH_LIST__}) {
    if (compiled / 10 <= of_card) newest = std::max(newest, compiled / 10);
  }
  return newest;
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
      const int architecture =
          read(cudaDevAttrComputeCapabilityMajor) * 10 + read(cudaDevAttrComputeCapabilityMinor);
      found.push_back({running_architecture(architecture), read(cudaDevAttrMultiProcessorCount),
                       read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                       COMPRESSLIB_SM90A && architecture == 90});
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
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = geometry.grid;
  config.blockDim = dim3(geometry.threads);
  config.dynamicSmemBytes = geometry.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &early;
  config.numAttrs = geometry.starts_early && card(context).architecture >= 90;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

using BoxMap = CUtensorMap;

// Describes copies of boxes of 64 or 128 bytes a line for ptx::copy_box.
inline BoxMap map_boxes(Context& context, const Array& array, const Box& box) {
  static const auto encode = [] {
    void* function;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0));
#else
    check_cuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, 0));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  check_cuda(cudaSetDevice(context.device));  // a new host thread has no context yet
  const auto [bytes, lines, slabs] = array.extent;
  const cuuint64_t sizes[] = {cuuint64_t(bytes), cuuint64_t(lines), cuuint64_t(slabs)};
  const cuuint64_t strides[] = {sizes[0], sizes[0] * sizes[1]};
  const cuuint32_t box_sizes[] = {cuuint32_t(box.bytes), cuuint32_t(box.lines),
                                  cuuint32_t(box.slabs)};
  const cuuint32_t steps[] = {1, 1, 1};
  BoxMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(array.data), sizes, strides,
             box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box.bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    check_cuda(cudaErrorInvalidValue);
  }
  return map;
}

inline void fill_bytes(Context& context, void* data, int value, int64_t bytes) {
  check_cuda(cudaMemsetAsync(data, value, bytes, static_cast<cudaStream_t>(context.stream)));
}

// The block's Geometry::shared_bytes of shared memory.
template <class T>
__device__ T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

}  // namespace compresslib
