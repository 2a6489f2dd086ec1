// One sample at a time, with no tables and no decoded rows: each value of the weight is multiplied
// in the register into which it was looked up.
#include "cpu/codebook_bands.h"
#include "cpu/codebook_planes.h"
#include "cpu/codebook_split.h"

namespace compresslib::codebook {
namespace {

using namespace table;
using Range = Split::Range;

constexpr int kRunRows = 16;  // whose codes one short load takes

// Adds the columns from `first_unit` on, one by one.
void add_rest(const Weight& weight, const float* codebook, int first_unit, int64_t first_row,
              int rows, const float* input, float* sums) {
  with_codes(weight, [&](const auto* codes) {
    codes += weight.offset(first_row, first_unit);
    for (int column = first_unit * weight.unit_columns; column < weight.columns;
         codes += kTileRows) {
      for (int place = 0; place < weight.codes_per_unit; ++place) {
        for (int i = 0; i < weight.block && column < weight.columns; ++i, ++column) {
          for (int row = 0; row < rows; ++row)
            sums[row] +=
                input[column] * codebook[weight.centroid(codes[row], place) * weight.block + i];
        }
      }
    }
  });
}

double rest_cycles(const Weight& weight, int first_unit, int64_t rows) {
  return 2.5 * rows * (weight.columns - first_unit * weight.unit_columns);
}

// A code costs its own load and a multiply-add straight from the codebook.
class Loaded {
 public:
  static double setup_cycles(const Weight& weight) {
    return Entries::cycles(weight) / (padding(weight) > 1 ? 1 : 4);
  }

  static double cycles(const Weight& weight, int64_t rows) {
    const int columns = weight.unit_columns;
    const double each_code = columns > kLanes || weight.wide() ? 1.2
                             : columns > 2                     ? 1
                             : columns > 1                     ? 0.8
                                                               : 0.6;
    // Nothing is prefetched, which shows once the codes outgrow L2.
    const double waiting = rows * weight.units > 1 << 20 ? 1.3 : 1;
    const double each_unit = waiting * std::max(1.5, 0.5 + each_code * rows);
    return ceil_div(columns, kLanes) * (weight.units * each_unit + (columns > 1 ? 10. : 3) * rows) +
           rest_cycles(weight, whole_units(weight), rows);
  }

  // The units that `add` takes, since it reads the input a whole vector at a time.
  static int whole_units(const Weight& weight) {
    return std::max(0, weight.columns - reach(weight) + weight.unit_columns) / weight.unit_columns;
  }

  Loaded(Context& context, const Weight& weight)
      : weight_(weight), entries_(context, weight, padding(weight)) {
    const int64_t floats = int64_t{entries_.count} * entries_.pitch;
    const int beyond = reach(weight) - entries_.pitch;
    if (!beyond) return;
    float* longer = context.scratch<float>(floats + beyond);
    std::fill_n(std::copy_n(entries_.values, floats, longer), beyond, 0.f);
    entries_.values = longer;
  }

  void add(int64_t first_row, int rows, const float* input, float* sums) const {
    with_codes(weight_, [&](const auto* codes) {
      with_width(vector_width(weight_), [&](auto width) {
        add_tile<width()>(codes + weight_.offset(first_row, 0), rows, input, sums);
      });
    });
  }

 private:
  static constexpr int kSums = 8;          // so that additions do not wait for each other
  static constexpr int kChunkUnits = 256;  // whose codes stay in L1 for all the rows

  // A multiply-add cannot load just two floats.
  template <int Width>
  using Vector = VectorOf<Width == 2 ? 4 : Width>::Type;

  // How many floats are loaded for a unit.
  static int reach(const Weight& weight) {
    return weight.unit_columns == 2 ? 4 : round_up(weight.unit_columns, vector_width(weight));
  }

  // Long entries are worth aligning only if they are loaded many times each.
  static int padding(const Weight& weight) {
    const int width = vector_width(weight);
    return width == kLanes && weight.rows * weight.units < 4 * weight.entries() ? 1 : width;
  }

  template <int Width, class Code>
  void add_tile(const Code* codes, int rows, const float* input, float* sums) const {
    const int unit_columns = weight_.unit_columns, end = whole_units(weight_);
    for (int unit = 0; unit < end; unit += kChunkUnits) {
      for (int column = 0; column < unit_columns; column += Width) {
        for (int row = 0, count; row < rows; row += count) {
          count = std::bit_floor<unsigned>(std::min(kSums, rows - row));
          with_width<kSums>(count, [&](auto count) {
            add_rows<Width, count()>(codes + int64_t{unit} * kTileRows + row,
                                     std::min(kChunkUnits, end - unit), column,
                                     input + unit * unit_columns + column, sums + row);
          });
        }
      }
    }
  }

  // Takes the piece of each unit that starts at `column`. Lanes past the unit's end are ignored.
  template <int Width, int Rows, class Code>
  [[gnu::noinline]] void add_rows(const Code* codes, int units, int column, const float* input,
                                  float* sums) const {
    constexpr int kWays = kSums / Rows;
    const Entries entries = entries_;
    const float* values = entries.values + column;
    const int64_t pitch = Width < kLanes ? Width : entries.pitch, step = weight_.unit_columns;
    Vector<Width> totals[kSums] = {};
    const auto add_unit = [&](int way) __attribute__((always_inline)) {
      Vector<Width> inputs;
      std::memcpy(&inputs, input, sizeof(inputs));
      const auto add = [&](int row, int64_t index) __attribute__((always_inline)) {
        auto total = totals[way * Rows + row];
        Vector<Width> entry;
        std::memcpy(&entry, values + index * pitch, sizeof(entry));
        keep_in_register(total += inputs * entry);
        totals[way * Rows + row] = total;
      };
      for_each_code<Rows>(codes, entries.count - 1, add);
      codes += kTileRows, input += step;
    };
    for (; units >= kWays; units -= kWays) {
#pragma GCC unroll 8
      for (int way = 0; way < kWays; ++way) add_unit(way);
    }
    for (; kWays > 1 && units; --units) add_unit(0);
#pragma GCC unroll 8
    for (int i = Rows; i < kSums; ++i) totals[i % Rows] += totals[i];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      if constexpr (Width == 1) {
        sums[row] += totals[row];
      } else {
        Floats lanes{};
        std::memcpy(&lanes, &totals[row], sizeof(totals[row]));
        sums[row] += total<Width / 2>(lane_numbers() < int(step - column) ? lanes : Floats{});
      }
    }
  }

  const Weight& weight_;
  Entries entries_;
};

// Look-ups in planes of bytes. Each lane of a band holds the codes of four rows.
template <class Method>
class InPlanes {
 public:
  static constexpr double kBandCycles = 0.8 * Method::kCycles + 2.5;
  static double setup_cycles(const Weight& weight) { return cutting_cycles<Method>(weight); }

  InPlanes(Context& context, const Weight& weight) : planes_(cut_planes<Method>(context, weight)) {}

  // Calls take(row, values) with one column of the units.
  template <int Bands>
  [[gnu::always_inline]] void look_up(const Quads& bands, int column, const auto& take) const {
    constexpr int kFields = Fields<Method::kSize>::kPerUnit;
    constexpr int kWays = kLanes == 16 ? Bands : 1;  // as the registers allow
#pragma GCC unroll 4
    for (int first = 0; first < Bands; first += kWays) {
      Bytes codes[kWays], found[kWays][kPlanes];
#pragma GCC unroll 4
      for (int way = 0; way < kWays; ++way) codes[way] = transpose_bytes(Bytes(bands[first + way]));
      Method::look_up(reinterpret_cast<const uint8_t*>(codes), kBytes, column % kFields,
                      planes_ + column / kFields * kPlanes * Method::kSize, Method::kSize, found);
#pragma GCC unroll 16
      for (int i = 0; i < 4 * kWays; ++i) take(4 * first + i, join_planes(found[i / 4])[i % 4]);
    }
  }

 private:
  const uint8_t* planes_;
};

// The same for 16 single values, where they fit in one register.
class InRegister {
 public:
  static constexpr double kBandCycles = 4;
  static double setup_cycles(const Weight&) { return 50; }

  InRegister(Context& context, const Weight& weight)
      : values_(load(Fields<16>(context, weight).values)) {}

  template <int Bands>
  [[gnu::always_inline]] void look_up(const Quads& bands, int column, const auto& take) const {
#pragma GCC unroll 16
    for (int i = 0; i < 4 * Bands; ++i)
      take(i, __builtin_shuffle(values_, Words(bands[i / 4]) >> (i % 4 * 8 + column * 4)));
  }

 private:
  Floats values_;
};

// For units of one or two columns. The codes of a few rows are transposed, so that a vector has a
// unit in each lane and shuffles can look all of them up.
template <class Codebook>
class Shuffled {
 public:
  static double setup_cycles(const Weight& weight) { return Codebook::setup_cycles(weight); }

  static double cycles(const Weight& weight, int64_t rows) {
    const double vector = 0.7 * kLanes * ceil_div(rows, kRunRows) +
                          weight.unit_columns * Codebook::kBandCycles * ceil_div(rows, 4);
    return weight.units / kLanes * std::max(1.5 * kLanes, vector) + 8. * rows +
           rest_cycles(weight, whole_units(weight), rows);
  }

  Shuffled(Context& context, const Weight& weight) : weight_(weight), codebook_(context, weight) {}

  static int whole_units(const Weight& weight) {
    return weight.columns / weight.unit_columns / kLanes * kLanes;
  }

  void add(int64_t first_row, int rows, const float* input, float* sums) const {
    const auto* codes = static_cast<const uint8_t*>(weight_.codes) + weight_.offset(first_row, 0);
    for (int row = 0; row < rows; row += kRunRows) {
      with_width<2>(weight_.unit_columns, [&](auto columns) {
        const int bands = ceil_div(rows - row, 4);
        (this->*(bands == 1   ? &Shuffled::add_run<columns(), 1>
                 : bands == 2 ? &Shuffled::add_run<columns(), 2>
                 : bands == 3 ? &Shuffled::add_run<columns(), 3>
                              : &Shuffled::add_run<columns(), 4>))(codes + row, input, sums + row);
      });
    }
  }

 private:
  template <int Columns, int Bands>
  [[gnu::noinline]] void add_run(const uint8_t* codes, const float* input, float* sums) const {
    const Codebook codebook = codebook_;
    Floats totals[4 * Bands] = {};
    for (int left = whole_units(weight_); left; left -= kLanes) {
      const Quads bands = gather_quads(
          [=](int lane) { return reinterpret_cast<const float*>(codes + lane * kTileRows); });
#pragma GCC unroll 2
      for (int column = 0; column < Columns; ++column) {
        Floats inputs = load(input);
        if (Columns == 2) {
          const Floats next = load(input + kLanes);
          inputs = column ? alternate<1>(inputs, next) : alternate<0>(inputs, next);
        }
        codebook.template look_up<Bands>(bands, column, [&](int row, Floats values) {
          totals[row] = fma(values, inputs, totals[row]);
        });
      }
      codes += kLanes * kTileRows, input += kLanes * Columns;
    }
#pragma GCC unroll 16
    for (int row = 0; row < 4 * Bands; ++row) sums[row] += total(totals[row]);
  }

  const Weight& weight_;
  const Codebook codebook_;
};

template <class Kernel>
Split split(const Product& product) {
  return {{0, product.batch}, 1, product.weight.rows, kRunRows, [&](int64_t samples, int64_t rows) {
            return samples * (Kernel::cycles(product.weight, rows) + 60);
          }};
}

// Calls body with the std::type_identity of the faster kernel.
template <class Body>
auto with_kernel(const Product& product, const Body& body) {
  const Weight& weight = product.weight;
  const auto loaded = [&] { return body(std::type_identity<Loaded>{}); };
  if (weight.unit_columns > 2) return loaded();
  const auto cycles = [&]<class Kernel>(std::type_identity<Kernel>) {
    return Kernel::setup_cycles(weight) + product.batch * Kernel::cycles(weight, weight.rows);
  };
  return with_shuffles<2 * kBytes, 256>(
      weight.code_mask + 1,
      [&]<class Method>(Method) {
        constexpr bool kFits = Method::kSize == 16 && kLanes == 16;
        std::type_identity<Shuffled<std::conditional_t<kFits, InRegister, InPlanes<Method>>>>
            kernel;
        return cycles(kernel) < cycles(std::type_identity<Loaded>{}) ? body(kernel) : loaded();
      },
      loaded);
}

template <class Kernel>
void multiply_with(Context& context, const Product& product) {
  const Weight& weight = product.weight;
  const Kernel kernel(context, weight);
  const Finish finish(context, product);
  const float* inputs =
      as_floats(context, weight.dtype, product.input, product.batch * weight.columns);
  const int whole_units = Kernel::whole_units(weight);
  const bool rest = whole_units < weight.units;
  const float* codebook = as_floats(context, weight.dtype, rest ? weight.codebook : nullptr,
                                    weight.centroids * weight.block);
  split<Kernel>(product).run(context, 0, [&](Range samples, Range rows, float*) {
    for (int64_t row = rows.first, end; row < rows.end; row = end) {
      end = std::min(rows.end, round_up(row + 1, kTileRows));
      for (int64_t sample = samples.first; sample < samples.end; ++sample) {
        const float* input = inputs + sample * weight.columns;
        float sums[kTileRows] = {};
        kernel.add(row, end - row, input, sums);
        if (rest) add_rest(weight, codebook, whole_units, row, end - row, input, sums);
        with_format(weight.dtype, [&]<class Format>(Format) {
          auto* output = static_cast<Format::Bits*>(product.output) + sample * weight.rows;
          finish.write<Format>(row, end - row, sums, output + row);
        });
      }
    }
  });
}

}  // namespace

double dots_cycles(const Product& product) {
  return with_kernel(product, [&]<class Kernel>(std::type_identity<Kernel>) {
    return Kernel::setup_cycles(product.weight) + split<Kernel>(product).cycles();
  });
}

void multiply_by_dots(Context& context, const Product& product) {
  with_kernel(product, [&]<class Kernel>(std::type_identity<Kernel>) {
    multiply_with<Kernel>(context, product);
  });
}

}  // namespace compresslib::codebook
