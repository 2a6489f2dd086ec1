// The host twin of csrc/cuda/runtime.cuh. Types and conversions are the CUDA toolkit's own.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_functions.h>

#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "intrinsics.h"
#include "scheduler.h"

// Static shared memory could be neither poisoned nor bounds-checked.
#undef __shared__
#undef __launch_bounds__
#define __launch_bounds__(...)

namespace compresslib {

inline const Card& card(const Context&) { return emulator::card(); }

template <class... Parameters>
void launch(Context&, void (*kernel)(Parameters...), const Geometry& geometry,
            std::type_identity_t<Parameters>... arguments) {
  if (!geometry.empty()) emulator::run(geometry, [&] { kernel(arguments...); });
}

struct BoxMap {
  Array array;
  Box box;
};

inline BoxMap map_boxes(Context&, const Array& array, const Box& box) {
  if (reinterpret_cast<uintptr_t>(array.data) % 16 || array.extent.bytes % 16 ||
      std::max(box.lines, box.slabs) > 256) {
    throw std::runtime_error("emulator: the driver would refuse to map these boxes");
  }
  return {array, box};
}

inline void fill_bytes(Context&, void* data, int value, int64_t bytes) {
  if (bytes) std::memset(data, value, bytes);
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

}  // namespace compresslib
