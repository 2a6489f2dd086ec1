// Binary weights with float activations. All the signed sums of a few activations fill one
// register, so a permute and an addition serve that many weights of a whole vector of outputs.

#include "cpu/binary_vectors.h"
#include "cpu/parallel.h"

namespace compresslib::binary {
namespace {

// Without a variable permute, a table is one activation and the look-up flips its sign.
constexpr int kTableBits = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 1;
constexpr int kWordTables = ceil_div(kWordBits, kTableBits);
// A chunk of words has as many tables as stay in L1.
constexpr int kTables = 24 * 1024 / sizeof(Floats);
// Outputs that share those tables.
constexpr int kMostVectors = 128;

Floats look_up(Floats table, Words bits) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(bits), table);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(table, __m256i(bits));
#else
  return Floats(Words(table) ^ bits << 31);
#endif
}

// Moves on to the next table's bits, for a run of kRunTables. On AMD's processors shifts compete
// with the permutes, so a multiplication stands in, which reaches only the lower 16 bits.
constexpr int kRunTables = kTableBits > 1 ? 16 / kTableBits : kWordTables;

Words next_bits(Words bits) {
#if defined(__AVX512F__)
  return Words(_mm512_mulhi_epu16(__m512i(bits), _mm512_set1_epi16(1 << (16 - kTableBits))));
#elif defined(__AVX2__)
  return Words(_mm256_mulhi_epu16(__m256i(bits), _mm256_set1_epi16(1 << (16 - kTableBits))));
#else
  return bits >> kTableBits;
#endif
}

void fill_tables(auto format, const void* data, int64_t first, int count, Floats* tables,
                 int stride) {
  Floats signs[kTableBits];
#pragma GCC unroll 4
  for (int bit = 0; bit < kTableBits; ++bit)
    signs[bit] =
        (lane_numbers() >> bit & (kTableBits > 1)) != 0 ? simd::splat(-1.f) : simd::splat(1.f);
  for (int column = 0; column < count; column += kWordBits) {
    float values[kWordBits];
#pragma GCC unroll 8
    for (int i = 0; i < kWordBits; i += kLanes) {
      simd::store(values + i, load(format, data, first + column + i, count - column - i));
    }
    const float* stored = values;
    asm("" : "+r"(stored) : : "memory");  // broadcasts from memory leave the permute units free
#pragma GCC unroll 32
    for (int bit = 0; bit < kWordBits; bit += kTableBits, tables += stride) {
      Floats table = signs[0] * stored[bit];
#pragma GCC unroll 4
      for (int i = 1; i < kTableBits; ++i) {
        if (bit + i < kWordBits) table = simd::fma(signs[i], simd::splat(stored[bit + i]), table);
      }
      *tables = table;
    }
  }
}

// Tables are [word][table of the word][row].
template <int Rows, int Vectors>
void add_tile(const Floats* tables, int stride, const Weight& weight, int output, int first_word,
              int words, Floats* totals) {
  const uint32_t* sources[Vectors];
  for (int v = 0; v < Vectors; ++v) {
    sources[v] = weight.bits + word_index(output + v * kLanes, first_word, weight.words());
  }
  Floats sums[Rows][Vectors] = {};
  for (int word = 0; word < words; ++word) {
    Words bits[Vectors];
#pragma GCC unroll 3
    for (int first = 0; first < kWordTables; first += kRunTables) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        bits[v] = load_words(sources[v] + word * kPanel) >> first * kTableBits;
      const int steps = std::min(kRunTables, kWordTables - first);
#pragma GCC unroll 5
      for (int step = 0; step < steps; ++step, tables += stride) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          if (step) bits[v] = next_bits(bits[v]);
        }
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          Floats table = tables[row];
          keep_in_register(table);
#pragma GCC unroll 8
          for (int v = 0; v < Vectors; ++v)
            keep_in_register(sums[row][v] += look_up(table, bits[v]));
        }
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Vectors; ++i) {
    totals[i / Vectors * kMostVectors + i % Vectors] += sums[i / Vectors][i % Vectors];
  }
}

void multiply(auto format, const void* input, int64_t first_row, int rows, const Weight& weight,
              int first_output, int vectors, void* output) {
  Floats tables[kTables], totals[kTileRows * kMostVectors];
  for (int row = 0; row < rows; ++row) std::fill_n(totals + row * kMostVectors, vectors, Floats{});
  const int chunk = kTables / (rows * kWordTables);
  for (int word = 0; word < weight.words(); word += chunk) {
    const int words = std::min(chunk, weight.words() - word), column = word * kWordBits;
    for (int row = 0; row < rows; ++row) {
      fill_tables(format, input, (first_row + row) * weight.columns + column,
                  std::min(words * kWordBits, weight.columns - column), tables + row, rows);
    }
    for_tiles<kMostVectors>(rows, vectors, [&]<int Rows, int Vectors>(int row, int vector) {
      add_tile<Rows, Vectors>(tables + row, rows, weight, first_output + vector * kLanes, word,
                              words, totals + row * kMostVectors + vector);
    });
  }
  for (int vector = 0; vector < vectors; ++vector) {
    const int first = first_output + vector * kLanes;
    const Affine affine(weight, first);
    for (int row = 0; row < rows; ++row) {
      store(format, output, (first_row + row) * weight.outputs + first,
            affine(totals[row * kMostVectors + vector]), 0, weight.outputs - first);
    }
  }
}

// With a handful of outputs the tables would take longer to build than to use. So the columns go in
// the lanes instead, and the signs of two outputs at a time become floats.
constexpr int kNarrowOutputs = 8;

template <int Rows>
void multiply_narrow(auto format, const void* input, int64_t first_row, const Weight& weight,
                     void* output) {
  const int64_t columns = weight.columns;
  const Words places = 1 << Words(lane_numbers());
  alignas(64) float totals[Rows][std::max(kLanes, kNarrowOutputs)] = {};
  for (int pair = 0; pair < weight.outputs; pair += 2) {
    constexpr int kWays = Rows > 1 ? 1 : 2;
    Floats sums[kWays][Rows][2] = {};
    const auto add_word = [&](int64_t word, int64_t count) __attribute__((always_inline)) {
      const uint32_t* bits = weight.bits + word * kPanel + pair;
#pragma GCC unroll 8
      for (int bit = 0; bit < kWordBits; bit += kLanes) {
        Floats signs[2];
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i)
          signs[i] = (bits[i] & places << bit) != 0 ? simd::splat(-1.f) : simd::splat(1.f);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          const Floats values = load(
              format, input, (first_row + row) * columns + word * kWordBits + bit, count - bit);
          Floats* own = sums[bit / kLanes % kWays][row];
          own[0] = simd::fma(values, signs[0], own[0]),
          own[1] = simd::fma(values, signs[1], own[1]);
        }
      }
    };
    for (int64_t word = 0; word < columns / kWordBits; ++word) add_word(word, kWordBits);
    if (columns % kWordBits) add_word(columns / kWordBits, columns % kWordBits);
#pragma GCC unroll 16
    for (int i = 0; i < 2 * Rows * kWays; ++i)
      totals[i / 2 % Rows][pair + i % 2] += simd::total(sums[i / 2 / Rows][i / 2 % Rows][i % 2]);
  }
  for (int first = 0; first < weight.outputs; first += kLanes) {
    const Affine affine(weight, first);
    for (int row = 0; row < Rows; ++row) {
      store(format, output, (first_row + row) * weight.outputs + first,
            affine(simd::load(totals[row] + first)), 0, weight.outputs - first);
    }
  }
}

void linear_narrow(Input input, int64_t rows, const Weight& weight, void* output) {
  const int64_t work = int64_t{3} * kTileRows * weight.outputs * ceil_div(weight.columns, kLanes);
  parallel_for(ceil_div(rows, kTileRows), kGrain / work, [&](int64_t begin, int64_t end) {
    simd::with_format(input.dtype, [&](auto format) {
      int64_t row = begin * kTileRows;
      const int64_t end_row = std::min(rows, end * kTileRows);
      for (; row + kTileRows <= end_row; row += kTileRows)
        multiply_narrow<kTileRows>(format, input.data, row, weight, output);
      for (; row < end_row; ++row) multiply_narrow<1>(format, input.data, row, weight, output);
    });
  });
}

}  // namespace

bool stays_packed(Context&, Dtype dtype, int64_t rows, const Weight& weight) {
#ifdef __AVX512F__
  // Only processors with bfloat16 products of their own outrun the look-ups.
  if (dtype == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16")) {
    if (__builtin_cpu_supports("amx-bf16")) return rows <= 32;
    return rows <= 128 || std::min(weight.outputs, weight.columns) >= 512;
  }
#endif
  return kTableBits > 1 || dtype != Dtype::float32 || rows <= 32;
}

void linear(Context&, Input input, int64_t rows, const Weight& weight, void* output) {
  if (rows == 0) return;
  if (weight.outputs <= kNarrowOutputs && weight.columns >= 16 * weight.outputs)
    return linear_narrow(input, rows, weight, output);
  const int64_t blocks = ceil_div(rows, kTileRows), vectors = ceil_div(weight.outputs, kLanes);
  // Every range builds the tables anew, so there are as few as keep the threads evenly busy.
  const int64_t fewest = ceil_div(vectors, kMostVectors), threads = thread_count();
  const int64_t wanted = blocks < 4 * threads ? round_up(fewest, threads) : fewest;
  const int range = round_up(ceil_div(vectors, wanted), 2 * kStripVectors);
  const int64_t work =
      std::min<int64_t>(rows, kTileRows) * range * weight.words() * kWordTables * 2;
  parallel_for(ceil_div(vectors, range) * blocks, kGrain / work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task % blocks * kTileRows, vector = task / blocks * range;
      simd::with_format(input.dtype, [&](auto format) {
        multiply(format, input.data, row, std::min<int64_t>(kTileRows, rows - row), weight,
                 vector * kLanes, std::min<int64_t>(range, vectors - vector), output);
      });
    }
  });
}

}  // namespace compresslib::binary
