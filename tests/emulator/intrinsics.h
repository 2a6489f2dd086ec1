// CUDA's built-in functions on the host. Warp-wide ones need all 32 lanes.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "scheduler.h"

using std::max;
using std::min;

namespace compresslib::emulator {

inline int lane() { return threadIdx.x % kWarp; }

// Every lane's value, by lane.
template <class T>
auto gather(const T& mine) {
  static_assert(sizeof(T) <= kOfferBytes);
  return [offers = exchange(&mine, sizeof(T))](int lane) -> const T& {
    return *reinterpret_cast<const T*>(offers + lane);
  };
}

}  // namespace compresslib::emulator

inline void __syncthreads() { compresslib::emulator::block_barrier(); }
inline void __syncwarp() { compresslib::emulator::gather(0); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return compresslib::emulator::gather(value)(lane & 31);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = compresslib::emulator::gather(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned{votes(lane)} << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, max(*address, value));
}

template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address | value);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcg(const T* address) {
  return *address;
}

template <class T>
T __ldcs(const T* address) {
  return *address;
}

template <class T>
void __stcs(T* address, T value) {
  *address = value;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> (shift & 31);
}
