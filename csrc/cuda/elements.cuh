// The three floating types, vectors of them, and reductions across a warp.
#pragma once

#include "cuda/runtime.cuh"

namespace compresslib {

// Calls body with a value of the C++ type that dtype names.
template <class Body>
void with_element(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float16) return body(__half{});
  if (dtype == Dtype::bfloat16) return body(__nv_bfloat16{});
  body(float{});
}

// Values that move in one load or store.
template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Pack {
  T values[Count];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ const T& operator[](int index) const { return values[index]; }
};

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Within each run of `lanes` lanes, a power of two. The whole warp must call it.
template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ T warp_sum(T value, int lanes = kWarp) {
  return warp_reduce(value, [](T a, T b) { return a + b; }, lanes);
}

}  // namespace compresslib
