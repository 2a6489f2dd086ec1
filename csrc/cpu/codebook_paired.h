// The fused product for bfloat16, where one instruction multiplies two columns of each sample.
// Both operands are bfloat16 already, so nothing is rounded that the plain kernel keeps.
#pragma once

#include "cpu/codebook_fused.h"

namespace compresslib::codebook {

struct Paired : Fused<1> {
  static bool available(Dtype dtype) {
#ifdef __AVX512F__
    // Intel's processors run the instruction at half the rate of a plain multiply-add.
    return dtype == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16") &&
           __builtin_cpu_is("amd");
#else
    return false;
#endif
  }

  static bool serves(const Weight& weight) {
    return weight.unit_columns > 1 && available(weight.dtype);
  }

  static int pairs(const Weight& weight) { return ceil_div(weight.unit_columns, 2); }

  static double cycles(const Weight& weight, int64_t vectors, int64_t rows) {
    return 2. * vectors * weight.columns + cycles_of(pairs(weight), weight.units, vectors, rows);
  }

  template <class Bits>
  static Bits join(Bits first, Bits second) {
    return first >> 16 | (second & 0xffff0000);
  }

  static Entries entries(Context& context, const Weight& weight) {
    Entries entries(context, weight, 2);
    entries.pitch /= 2;
    const int64_t count = int64_t{entries.count} * entries.pitch;
    float* joined = context.scratch<float>(count);
    for (int64_t i = 0; i < count; ++i) {
      joined[i] = std::bit_cast<float>(join(std::bit_cast<uint32_t>(entries.values[2 * i]),
                                            std::bit_cast<uint32_t>(entries.values[2 * i + 1])));
    }
    entries.values = joined;
    return entries;
  }

  static void adapt(const Weight& weight, Floats* panel, int vectors) {
    using simd::Words;
    const Floats* source = panel;
    for (int unit = 0; unit < weight.units; ++unit) {
      for (int left = weight.unit_columns; left > 0; left -= 2) {
        for (int i = 0; i < vectors; ++i) {
          panel[i] =
              Floats(join(Words(source[i]), left > 1 ? Words(source[vectors + i]) : Words{}));
        }
        panel += vectors, source += std::min(left, 2) * vectors;
      }
    }
  }

  static Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __AVX512F__
    // Not the intrinsic, which would make the whole kernel need a target of its own.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
  }

  template <class... Arguments>
  static void multiply(const Arguments&... arguments) {
    multiply_with<multiply_add>(arguments...);
  }
};

}  // namespace compresslib::codebook
