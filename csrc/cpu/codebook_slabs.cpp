// A small codebook is cut into four planes of bytes, which shuffles look up for all of a slab's
// rows at once. From a large one, or one of long blocks, entries are loaded and transposed.
#include "cpu/codebook_slabs.h"

#include "cpu/codebook_planes.h"

namespace compresslib::codebook {
namespace {

using namespace table;

double loading_cycles(const Weight& weight, int vectors) {
  return vectors * kLanes * (0.2 + 0.7 * ceil_div(weight.unit_columns, 4));
}

template <class Method>
double shuffling_cycles(const Weight& weight, int vectors) {
  return 1 +
         weight.unit_columns * (0.8 * Method::kCycles + 2) * std::bit_ceil<unsigned>(vectors) / 4;
}

// Calls body with the method of shuffling, or `otherwise` if loading is faster.
template <class Body, class Otherwise>
auto with_method(const Weight& weight, const Body& body, const Otherwise& otherwise) {
  return with_shuffles<2 * kBytes, 256>(
      weight.code_mask + 1,
      [&]<class Method>(Method method) {
        const double units = double(weight.units) * ceil_div(weight.rows, kSlabRows);
        const double saving =
            loading_cycles(weight, kSlabVectors) - shuffling_cycles<Method>(weight, kSlabVectors);
        const bool faster = Method::kSize == 16 || units * saving > cutting_cycles<Method>(weight);
        return faster ? body(method) : otherwise();
      },
      otherwise);
}

// The first `Count` lanes of `a` and then those of `b`, over and over.
template <int Count>
Ints join_starts(Ints a, Ints b) {
  const Ints lanes = lane_numbers();
  return __builtin_shuffle(a, b, lanes % Count + lanes / Count % 2 * kLanes);
}

// The codes of `Vectors` vectors of rows, from as many units as fill the result; the `last` one
// stands in for those after it. Joining planes works within each 16 bytes, so the codes are dealt
// out in the order that undoes it.
template <int Vectors>
[[gnu::always_inline]] inline Bytes deal(const uint8_t* codes, int first, int last) {
  const auto unit = [&](int i) {
    return Ints(load_bytes(codes + std::min(first + i, last) * kTileRows));
  };
  constexpr int kCount = Vectors * kLanes / 4;
  Ints all = unit(0);
  if constexpr (Vectors < 4) all = join_starts<kCount>(all, unit(1));
  if constexpr (Vectors < 2)
    all = join_starts<2 * kCount>(all, join_starts<kCount>(unit(2), unit(3)));
  const Ints lanes = lane_numbers();
  return Bytes(__builtin_shuffle(all, lanes % 4 * (kLanes / 4) + lanes / 4));
}

// Two vectors of codes at a time, which share the loads of the planes.
template <class Method, int Vectors>
[[gnu::noinline]] void shuffle_units(const uint8_t* planes, const uint8_t* codes, int units,
                                     int64_t unit_columns, SlabColumn* slab) {
  constexpr int kFields = Fields<Method::kSize>::kPerUnit, kPitch = kPlanes * Method::kSize;
  constexpr int kUnits = kSlabVectors / Vectors;  // in a vector of codes
  const uint8_t* const end = planes + unit_columns / kFields * kPitch;
  for (int unit = 0; unit < units; unit += 2 * kUnits, slab += (2 * kUnits - 1) * unit_columns) {
    const uint8_t* first = codes + unit * kTileRows;
    const auto deal_both = [&](int last) __attribute__((always_inline)) {
      return std::array{deal<Vectors>(first, 0, last), deal<Vectors>(first, kUnits, last)};
    };
    const auto dealt =
        unit + 2 * kUnits <= units ? deal_both(2 * kUnits) : deal_both(units - unit - 1);
#pragma GCC unroll 2
    for (int field = 0; field < kFields; ++field) {
      const uint8_t* tables = planes;
      do {
        Bytes found[2][kPlanes];
        Method::look_up(reinterpret_cast<const uint8_t*>(dealt.data()), kBytes, field, tables,
                        Method::kSize, found);
#pragma GCC unroll 2
        for (int way = 0; way < 2; ++way) {
          const Quads values = join_planes(found[way]);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i)
            slab[(way * kUnits + i / Vectors) * unit_columns][i % Vectors] = values[i];
        }
        ++slab;
      } while ((tables += kPitch) != end);
    }
  }
}

// The upper two planes are all there is of bfloat16.
template <class Method>
[[gnu::noinline]] void shuffle_pairs(const uint8_t* planes, const uint8_t* codes, int units,
                                     SlabColumn* slab) {
  for (int unit = 0; unit < units; unit += 2, ++slab) {
    const Bytes dealt[] = {deal<kSlabVectors>(codes, unit, units - 1),
                           deal<kSlabVectors>(codes, unit + 1, units - 1)};
    Bytes found[2][2];
    Method::look_up(reinterpret_cast<const uint8_t*>(dealt), kBytes, 0, planes + 2 * Method::kSize,
                    Method::kSize, found);
    const Quads pairs = join_planes({found[0][0], found[0][1], found[1][0], found[1][1]});
#pragma GCC unroll 4
    for (int v = 0; v < kSlabVectors; ++v) (*slab)[v] = pairs[v];
  }
}

// Writes `Columns` of every four, and may run past the end of a unit.
template <int Columns, class Code>
[[gnu::noinline]] void load_units(const Entries entries, const Code* codes, int vectors, int units,
                                  int unit_columns, SlabColumn* slab) {
  const int64_t pitch = Columns < 4 ? 4 : entries.pitch;
  for (; units; --units, codes += kTileRows, slab += unit_columns) {
    for (int column = 0; column < (Columns < 4 ? 1 : unit_columns); column += 4) {
      const float* values = entries.values + column;
      for (int v = 0; v < vectors; ++v) {
        const Code* run = codes + v * kLanes;
        const Quads quads =
            gather_quads([&](int lane) { return values + entries.index(run[lane]) * pitch; });
#pragma GCC unroll 4
        for (int i = 0; i < Columns; ++i) slab[column + i][v] = quads[i];
      }
    }
  }
}

}  // namespace

Slabs::Slabs(Context& context, const Weight& weight) : weight_(weight) {
  with_method(
      weight, [&]<class Method>(Method) { planes_ = cut_planes<Method>(context, weight); },
      [&] { entries_.emplace(context, weight, 4); });
}

double Slabs::setup_cycles(const Weight& weight) {
  return with_method(
      weight, [&]<class Method>(Method) { return cutting_cycles<Method>(weight); },
      [&] { return Entries::cycles(weight); });
}

double Slabs::unit_cycles(const Weight& weight, int vectors) {
  return with_method(
      weight, [&]<class Method>(Method) { return shuffling_cycles<Method>(weight, vectors); },
      [&] { return loading_cycles(weight, vectors); });
}

bool Slabs::can_pair(const Weight& weight) {
  return weight.unit_columns == 1 &&
         with_method(weight, [](auto) { return true; }, [] { return false; });
}

void Slabs::decode_pairs(int64_t first_row, int first_unit, int units, SlabColumn* slab) const {
  const auto* codes =
      static_cast<const uint8_t*>(weight_.codes) + weight_.offset(first_row, first_unit);
  with_method(
      weight_, [&]<class Method>(Method) { shuffle_pairs<Method>(planes_, codes, units, slab); },
      [] {});
}

void Slabs::decode(int64_t first_row, int vectors, int first_unit, int units,
                   SlabColumn* slab) const {
  const int64_t offset = weight_.offset(first_row, first_unit);
  const int columns = weight_.unit_columns;
  const auto by_shuffles = [&]<class Method>(Method) {
    with_width<kSlabVectors>(std::bit_ceil<unsigned>(vectors), [&](auto vectors) {
      shuffle_units<Method, vectors()>(planes_, static_cast<const uint8_t*>(weight_.codes) + offset,
                                       units, columns, slab);
    });
  };
  with_method(weight_, by_shuffles, [&] {
    with_codes(weight_, [&](const auto* codes) {
      with_width<4>(std::bit_ceil<unsigned>(columns), [&](auto width) {
        load_units<width()>(*entries_, codes + offset, vectors, units, columns, slab);
      });
    });
  });
}

}  // namespace compresslib::codebook
