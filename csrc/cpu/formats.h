// Vectors of float16 and bfloat16, to and from float32, on every tier.
#pragma once

#include "api/context.h"
#include "cpu/simd.h"

namespace compresslib::simd {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

// A stored type: its Bits, and a vector of them Packed, to and from float32. Rounding is to even.
template <Dtype>
struct Format {
  using Bits = float;
  using Packed = Floats;
  static Floats widen(Floats values) { return values; }
  static Floats narrow(Floats values) { return values; }
};

template <>
struct Format<Dtype::bfloat16> {
  using Bits = uint16_t;
  using Packed = Shorts;

  static Floats widen(Shorts bits) {
    // The compiler would convert half a vector at a time.
#if defined(__AVX512F__)
    return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits))) << 16);
#elif defined(__AVX2__)
    return Floats(Words(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
    return Floats(__builtin_convertvector(bits, Words) << 16);
#endif
  }

  static Shorts narrow(Floats values) {
    const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((values == values ? rounded : bits) >> 16, Shorts);
  }
};

template <>
struct Format<Dtype::float16> {
  using Bits = uint16_t;
  using Packed = Shorts;

#if defined(__AVX512F__)
  static Floats widen(Shorts bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
  static Shorts narrow(Floats values) { return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, 0)); }
#elif defined(__AVX2__)
  static Floats widen(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
  static Shorts narrow(Floats values) { return Shorts(_mm256_cvtps_ph(values, 0)); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats widen(Shorts bits) {
    const Words wide = __builtin_convertvector(bits, Words), size = wide & 0x7fff;
    const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    Words result = size < 0x400 ? subnormal : (size << 13) + kRebias;
    result = size >= 0x7c00 ? result + kRebias : result;
    return Floats(result | (wide & 0x8000) << 16);
  }

  static Shorts narrow(Floats values) {
    const Floats size = Floats(Words(values) & INT32_MAX);
    const Words bits = Words(size), normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5 is that of a subnormal.
    Words result = size < 0x1p-14f ? Words(size + 0.5f) & 0x7ff : normal;
    result = size < 65520.f ? result : size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
    return __builtin_convertvector(result | (Words(values) >> 16 & 0x8000), Shorts);
  }
#endif
};

using Single = Format<Dtype::float32>;

// A vector of the first `count` values, with zeros after them if they are too few.
template <class Format>
[[gnu::always_inline]] inline Floats load_as(const typename Format::Bits* source, int64_t count) {
  typename Format::Packed packed{};
  if (count >= kLanes) [[likely]] {
    std::memcpy(&packed, source, sizeof(packed));
#if defined(__AVX512F__)
  } else if constexpr (sizeof(*source) == 4) {
    packed = _mm512_maskz_loadu_ps((1 << count) - 1, source);
  } else {
    packed = Shorts(_mm256_maskz_loadu_epi16((1 << count) - 1, source));
#else
#ifdef __AVX2__
  } else if constexpr (sizeof(*source) == 4) {
    packed = _mm256_maskload_ps(source, __m256i(lane_numbers() < int(count)));
#endif
  } else {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < count) packed[lane] = source[lane];
    }
#endif
  }
  return Format::widen(packed);
}

// Stores no more than `count` of the values.
template <class Format>
[[gnu::always_inline]] inline void store_as(typename Format::Bits* target, Floats values,
                                            int64_t count) {
  const typename Format::Packed packed = Format::narrow(values);
  if (count >= kLanes) [[likely]] {
    std::memcpy(target, &packed, sizeof(packed));
#if defined(__AVX512F__)
  } else if constexpr (sizeof(*target) == 4) {
    _mm512_mask_storeu_ps(target, (1 << count) - 1, packed);
  } else {
    _mm256_mask_storeu_epi16(target, (1 << count) - 1, __m256i(packed));
#else
  } else {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < count) target[lane] = packed[lane];
    }
#endif
  }
}

template <class Format>
void widen_run(const typename Format::Bits* source, int64_t count, float* target) {
  for (; count > 0; count -= kLanes, source += kLanes, target += kLanes) {
    store_as<Single>(target, load_as<Format>(source, count), count);
  }
}

// The same, but it writes whole vectors, with zeros after the values.
template <class Format>
void widen_vectors(const typename Format::Bits* source, int64_t count, float* target) {
  for (int64_t done = 0; done < count; done += kLanes) {
    store(target + done, load_as<Format>(source + done, count - done));
  }
}

// Calls body with the Format that dtype names.
template <class Body>
auto with_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float16) return body(Format<Dtype::float16>{});
  if (dtype == Dtype::bfloat16) return body(Format<Dtype::bfloat16>{});
  return body(Format<Dtype::float32>{});
}

}  // namespace compresslib::simd
