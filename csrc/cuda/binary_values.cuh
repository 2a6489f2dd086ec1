// Floats on their way into and out of the binary kernels.
#pragma once

#include "api/binary.h"
#include "cuda/outputs.cuh"

namespace compresslib::binary {

__device__ inline Affine affine_of(const Weight& weight, int output) {
  return {weight.scale, weight.bias, weight.outputs, output};
}

// Asks for all the bits of some outputs, which lie together. Safe before take_turn.
__device__ inline void prefetch_weights(const Weight& weight, int first_output, int outputs) {
  const int64_t end =
      word_index(min(first_output + outputs, weight.panels() * kPanel), 0, weight.words());
#pragma unroll 1
  for (int64_t i = word_index(first_output, threadIdx.x, weight.words()); i < end;
       i += blockDim.x * kPanel) {
    ptx::prefetch_to_l2(weight.bits + i);
  }
}

// The words of four outputs, from a multiple of four on. Past the end, the last ones stand in.
class FourOutputs {
 public:
  __device__ FourOutputs(const Weight& weight, int output)
      : bits_(weight.bits +
              word_index(min(output, weight.panels() * kPanel - 4), 0, weight.words())),
        last_(weight.words() - 1) {}

  __device__ uint4 operator[](int word) const {
    return *reinterpret_cast<const uint4*>(bits_ + min(word, last_) * kPanel);
  }

 private:
  const uint32_t* bits_;
  int last_;
};

// The values behind one byte of signs.
template <class T>
union alignas(16) Octet {
  uint32_t words[2 * sizeof(T)];
  T values[8];
};

// Whether rows of this length consist of whole, aligned octets.
inline bool in_octets(const void* data, int64_t columns) {
  return is_aligned(data, 16) && columns % 8 == 0;
}

// Zeros past the first `count` values. `Whole` promises what in_octets checks, and a stride of 1.
template <bool Whole, class T>
__device__ Octet<T> load_octet(const T* first, int stride, int count) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  Octet<T> octet{};
  if constexpr (Whole) {
#pragma unroll
    for (int i = 0; i < int(sizeof(T)) / 2; ++i) {
      const uint4 four = count > 0 ? reinterpret_cast<const uint4*>(first)[i] : uint4{};
      octet.words[4 * i] = four.x, octet.words[4 * i + 1] = four.y;
      octet.words[4 * i + 2] = four.z, octet.words[4 * i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bits =
          i < count ? reinterpret_cast<const Bits*>(first)[int64_t{stride} * i] : 0;
      octet.words[i * sizeof(T) / 4] += bits << i * sizeof(T) % 4 * 8;
    }
  }
  return octet;
}

// Signs in the low byte, and kSawNan above them.
using OctetSigns = uint16_t;
constexpr int kSawNan = 1 << 8;

template <class T>
__device__ OctetSigns signs_of(const Octet<T>& octet) {
  uint32_t signs = 0, nans = 0;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (octet.values[i] < 0) signs |= 1 << i;
      nans |= octet.values[i] != octet.values[i];
    }
  } else {
    // In pairs: one at a time, the comparisons would take as long as reading the values.
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair pair = reinterpret_cast<const Pair&>(octet.words[i]);
      signs |= __hlt2_mask(pair, Pair{}) & 0x20001 << 2 * i;
      nans |= __hneu2_mask(pair, pair);
    }
    signs |= signs >> 16;
  }
  return nans ? signs | kSawNan : signs;
}

// Four neighbouring OctetSigns.
struct alignas(8) WordSigns {
  uint32_t low, high;

  __device__ uint32_t bits() const { return ptx::permute_bytes(low, high, 0x6420); }
  __device__ bool saw_nan() const { return (low | high) & (kSawNan << 16 | kSawNan); }
};

}  // namespace compresslib::binary
