// The ways to look up a vector of codes in a table of bytes.
//
// Instructions beyond the tier are assembly, so that the compiler puts them nowhere else.
#pragma once

#include "cpu/bytes.h"
#include "cpu/codebook.h"

namespace compresslib::codebook::table {

using namespace simd;

// Each method looks up one field of `Ways` vectors of codes, which share the loads of the tables,
// in `Planes` tables that lie `pitch` apart. kCycles is for one vector in two planes.

// A shuffle for each 16 entries. It gives zero for codes below them, and each 16 are stored xor
// the 16 before, so the results cancel down to the code's own entry.
template <int Size>
struct Shuffles {
  static constexpr int kSize = Size, kChain = std::min(Size, 128);
  static constexpr double kCycles = 1.5 + Size / 9.5;
  using Code = uint8_t;

  template <int Ways, int Planes>
  [[gnu::always_inline]] static void look_up(const Code* codes, int64_t stride, int field,
                                             const uint8_t* tables, int pitch,
                                             Bytes (&found)[Ways][Planes]) {
    Bytes indices[Ways], halves[Size / kChain][Ways][Planes] = {};
#pragma GCC unroll 8
    for (int way = 0; way < Ways; ++way) {
      indices[way] =
          Bytes(BytePairs(load_bytes(codes + way * stride)) >> 4 * field) & uint8_t{kChain - 1};
    }
#pragma GCC unroll 8
    for (int link = 0; link < kChain / 16; ++link) {
#pragma GCC unroll 8
      for (int i = 0; i < Size / kChain * Planes; ++i) {
        const int half = i / Planes, plane = i % Planes;
        const Bytes table = repeat_16(tables + plane * pitch + half * kChain + link * 16);
#pragma GCC unroll 8
        for (int way = 0; way < Ways; ++way) {
          const Bytes bytes = shuffle(table, indices[way]);
          halves[half][way][plane] = link ? halves[half][way][plane] ^ bytes : bytes;
          if (Size > 16) keep_in_register(halves[half][way][plane]);
        }
      }
      if (16 * (link + 1) == kChain) break;
#pragma GCC unroll 8
      for (int way = 0; way < Ways; ++way) {
        keep_in_register(indices[way] -= 16);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Ways * Planes; ++i) {
      const int way = i / Planes, plane = i % Planes;
      found[way][plane] = SignedBytes(load_bytes(codes + way * stride)) < 0
                              ? halves[Size > kChain][way][plane]
                              : halves[0][way][plane];
    }
  }
};

#ifdef __AVX512F__
inline bool can_permute() { return __builtin_cpu_supports("avx512vbmi"); }

// AVX-512 VBMI, whose permutes take 64 or 128 entries at once.
template <int Size>
struct Permutes {
  static constexpr int kSize = Size, kChain = 16;
  static constexpr double kCycles = 2.4 + Size / 50.;
  using Code = std::conditional_t<(Size > 256), uint16_t, uint8_t>;

  template <int Ways, int Planes>
  [[gnu::always_inline]] static void look_up(const Code* codes, int64_t stride, int /*field*/,
                                             const uint8_t* tables, int pitch,
                                             Bytes (&found)[Ways][Planes]) {
    Bytes indices[Ways];
    __mmask64 ninth_bits[Ways];
#pragma GCC unroll 8
    for (int way = 0; way < Ways; ++way) {
      indices[way] = load_bytes(codes + way * stride);
      if constexpr (Size > 256) {
        const Bytes first = indices[way], second = load_bytes(codes + way * stride + kBytes / 2);
        Bytes evens;
        for (int i = 0; i < kBytes; ++i) evens[i] = 2 * i;
        indices[way] = permute(first, second, evens);
        ninth_bits[way] =
            _mm512_test_epi8_mask(__m512i(permute(first, second, evens + 1)), _mm512_set1_epi8(1));
      }
    }
#pragma GCC unroll 8
    for (int plane = 0; plane < Planes; ++plane) {
      Bytes table[Size / kBytes];
#pragma GCC unroll 8
      for (int i = 0; i < Size / kBytes; ++i) {
        table[i] = load_bytes(tables + plane * pitch + i * kBytes);
        keep_in_register(table[i]);
      }
#pragma GCC unroll 8
      for (int way = 0; way < Ways; ++way) {
        found[way][plane] = of_byte(table, indices[way]);
        if constexpr (Size > 256) {
          const Bytes upper = of_byte(table + 4, indices[way]);
          found[way][plane] = Bytes(
              _mm512_mask_blend_epi8(ninth_bits[way], __m512i(found[way][plane]), __m512i(upper)));
        }
      }
    }
  }

 private:
  static Bytes permute(Bytes first, Bytes second, Bytes indices) {
    asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(first), "v"(second));
    return indices;
  }

  // Lanes outside the mask keep their index.
  static Bytes permute(Bytes first, Bytes second, Bytes indices, __mmask64 mask) {
    asm("vpermi2b %2, %1, %0%{%3%}" : "+v"(indices) : "v"(first), "v"(second), "Yk"(mask));
    return indices;
  }

  [[gnu::always_inline]] static Bytes of_byte(const Bytes* table, Bytes indices) {
    if constexpr (Size == 64) {
      asm("vpermb %2, %1, %0" : "=v"(indices) : "v"(indices), "v"(table[0]));
      return indices;
    } else if constexpr (Size == 128) {
      return permute(table[0], table[1], indices);
    } else {
      const __mmask64 upper = _mm512_movepi8_mask(__m512i(indices));
      indices = permute(table[2], table[3], indices, upper);
      return permute(table[0], table[1], indices, _knot_mask64(upper));
    }
  }
};
#endif

// Calls body with the fastest method for tables of `size` entries, or `otherwise` if they are too
// large: over MostShuffled, or on a processor that can permute, over MostPermuted.
template <int MostShuffled, int MostPermuted, class Body, class Otherwise>
auto with_shuffles(int size, const Body& body, const Otherwise& otherwise) {
#ifdef __AVX512F__
  if (16 < size && size <= MostPermuted && can_permute()) {
    return size <= 64    ? body(Permutes<64>{})
           : size == 128 ? body(Permutes<128>{})
           : size == 256 ? body(Permutes<256>{})
                         : body(Permutes<MostPermuted>{});
  }
#endif
  if (size > MostShuffled || !can_shuffle()) return otherwise();
  return size <= 16    ? body(Shuffles<16>{})
         : size == 32  ? body(Shuffles<32>{})
         : size == 64  ? body(Shuffles<std::min(64, MostShuffled)>{})
         : size == 128 ? body(Shuffles<std::min(128, MostShuffled)>{})
                       : body(Shuffles<MostShuffled>{});
}

}  // namespace compresslib::codebook::table
