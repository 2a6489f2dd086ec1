// One sample at a time: a table holds its products with every centroid, and a code then costs a
// look-up and an addition.
//
// Where they are rounded to integers, each chunk of units has its own scale, so an outlier coarsens
// only the products beside it.
#include <atomic>
#include <vector>

#include "cpu/codebook_table_floats.h"
#include "cpu/codebook_table_planes.h"

namespace compresslib::codebook {
namespace {

using namespace table;

constexpr int kRoundSamples = 8;     // that read a chunk of codes while it is in the cache
constexpr double kMostError = 3e-4;  // in float32, relative to a sample's largest output
constexpr int kLeastUnits = 16;      // of a worker, below which workers divide the rows instead

// Calls body with the std::type_identity of the fastest tables, or returns `otherwise`.
template <class Result, class Body>
Result with_tables(const Weight& weight, Result otherwise, const Body& body) {
  const int size = weight.code_mask + 1;
  if (size > 512) return otherwise;
  // Beyond four entries to a byte of the vector, scalar loads are faster.
  return with_shuffles<4 * kBytes, 512>(
      size, [&]<class Method>(Method) { return body(std::type_identity<PlaneTables<Method>>{}); },
      [&] {
        return weight.wide() ? body(std::type_identity<FloatTables<512>>{})
                             : body(std::type_identity<FloatTables<256>>{});
      });
}

template <class Tables>
double sample_cycles(const Weight& weight) {
  const double products = 0.55 * weight.unit_columns * Tables::kSize / kLanes;
  const double unit = products + Tables::kRoundingCycles + weight.tiles() * Tables::kTileCycles;
  return weight.units * unit + 1.5 * weight.rows + 0.5 * weight.columns + 1000;
}

float largest_size(int64_t count, const auto& value) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < count; ++i)
    bits = std::max(bits, std::bit_cast<uint32_t>(std::abs(value(i))));
  return std::bit_cast<float>(bits);
}

template <class Tables>
struct Operands {
  const Product& product;
  const typename Tables::Source source;
  const Finish finish;
  const float largest_scale =
      largest_size(product.weight.rows, [&](int64_t row) { return finish.scales[row]; });
};

// Workers that multiply a range of samples together. They divide the units first, so that no table
// is built twice, and add up their sums after.
template <class Tables>
class alignas(64) Team {
 public:
  Team(Context& context, const Operands<Tables>& operands, int64_t begin, int64_t end,
       int most_workers)
      : product_(operands.product),
        weight_(product_.weight),
        source_(operands.source),
        finish_(operands.finish),
        largest_scale_(operands.largest_scale),
        tiles_(weight_.tiles()),
        pitch_(round_up(round_up(weight_.units, kFieldStep) * weight_.unit_columns, 16)),
        first_sample_(begin),
        end_sample_(end) {
    const int64_t samples = std::min<int64_t>(end - begin, kRoundSamples);
    const int64_t most_parts = ceil_div(weight_.units, kLeastUnits);
    const int workers = worker_count(std::min<int64_t>(most_workers, most_parts * tiles_),
                                     samples * sample_cycles<Tables>(weight_));
    bands_ = ceil_div(workers, most_parts);
    parts_ = workers / bands_;
    inputs_ = context.scratch<float>(samples * (pitch_ + parts_ * tiles_ * kTileRows));
    variances_ = context.scratch<double>(parts_ * kRoundSamples);
    sums_ = inputs_ + samples * pitch_;
  }

  // False if a product is not finite, or if the rounding would show in many outputs.
  bool run() {
    for (; first_sample_ < end_sample_; first_sample_ += kRoundSamples) {
      samples_ = std::min<int64_t>(kRoundSamples, end_sample_ - first_sample_);
      for (int sample = 0; sample < samples_; ++sample) read(sample);
      std::atomic<bool> finite = true;
      parallel_for(parts_ * bands_, 1, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          if (!look_up(task % parts_, task / parts_)) finite = false;
        }
      });
      if (!finite) return false;
      const double cycles = 0.25 * samples_ * (parts_ + 2) * weight_.rows;
      share_out(worker_count(std::min<int64_t>(parts_ * bands_, tiles_), cycles), tiles_,
                [&](int, int64_t begin, int64_t end) {
                  for (int sample = 0; sample < samples_; ++sample) add_parts(sample, begin, end);
                });
      for (int sample = 0; sample < samples_; ++sample) {
        if (!refine(sample)) return false;
        write(sample);
      }
    }
    return true;
  }

 private:
  float* sums(int sample, int part, int64_t tile) const {
    return sums_ + ((sample * parts_ + part) * tiles_ + tile) * kTileRows;
  }

  void read(int sample) {
    float* input = inputs_ + sample * pitch_;
    widen(weight_.dtype, product_.input, (first_sample_ + sample) * weight_.columns,
          weight_.columns, input);
    std::fill(input + weight_.columns, input + pitch_, 0.f);
    coarse_limits_[sample] = source_.coarse_limit(input);
  }

  void write(int sample) const {
    simd::with_format(weight_.dtype, [&]<class Format>(Format) {
      auto* output = static_cast<Format::Bits*>(product_.output);
      finish_.write<Format>(0, weight_.rows, sums(sample, 0, 0),
                            output + (first_sample_ + sample) * weight_.rows);
    });
  }

  bool look_up(int part, int band) const {
    const auto boundary = [&](int64_t part) {
      return std::min<int>(weight_.units, round_up(weight_.units * part / parts_, kFieldStep));
    };
    const int64_t first_tile = tiles_ * band / bands_, end_tile = tiles_ * (band + 1) / bands_;
    for (int sample = 0; sample < samples_; ++sample)
      std::fill(sums(sample, part, first_tile), sums(sample, part, end_tile), 0.f);
    const auto* codes = static_cast<const typename Tables::Code*>(weight_.codes);
    Tables tables(source_);
    double variances[kRoundSamples] = {};
    for (int unit = boundary(part), end = boundary(part + 1); unit < end;
         unit += Tables::kChunkUnits) {
      const int units = std::min(Tables::kChunkUnits, end - unit);
      for (int sample = 0; sample < samples_; ++sample) {
        const float* input = inputs_ + sample * pitch_ + unit * weight_.unit_columns;
        if (!tables.build(input, unit, units, coarse_limits_[sample])) return false;
        variances[sample] += tables.variance();
        tables.add(codes + weight_.offset(first_tile * kTileRows, unit),
                   weight_.offset(kTileRows, 0), end_tile - first_tile,
                   reinterpret_cast<Floats*>(sums(sample, part, first_tile)));
      }
    }
    if (!band) std::copy_n(variances, kRoundSamples, variances_ + part * kRoundSamples);
    return true;
  }

  // Leaves the totals in the first part, in the order of the rows.
  void add_parts(int sample, int64_t first_tile, int64_t end_tile) const {
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      float totals[kTileRows] = {};
      for (int part = 0; part < parts_; ++part) {
        for (int row = 0; row < kTileRows; ++row) totals[row] += sums(sample, part, tile)[row];
      }
      float* target = sums(sample, 0, tile);
      if (!Tables::kInterleaved) {
        std::copy_n(totals, kTileRows, target);
        continue;
      }
      for (int row = 0; row < kTileRows; row += 4 * kLanes) {
        for (int i = 0; i < kLanes; ++i) {
          for (int j = 0; j < 4; ++j) target[row + 4 * i + j] = totals[row + j * kLanes + i];
        }
      }
    }
  }

  // Computes again, without tables, the rows whose scale would make the rounding show beside the
  // sample's largest output. False if they are too many.
  bool refine(int sample) const {
    float* totals = sums(sample, 0, 0);
    const float* scales = finish_.scales;
    double variance = 0;
    for (int part = 0; part < parts_; ++part) variance += variances_[part * kRoundSamples + sample];
    const float largest =
        largest_size(weight_.rows, [=](int64_t row) { return totals[row] * scales[row]; });
    const double error = 4 * std::sqrt(variance),
                 allowed = kMostError * slack(weight_.dtype) * largest;
    if (error * largest_scale_ <= allowed) return true;
    const auto shows = [=](float scale) { return error * std::abs(scale) > allowed; };
    if (std::count_if(scales, scales + weight_.rows, shows) > ceil_div(weight_.rows, 32))
      return false;
    for (int64_t row = 0; row < weight_.rows; ++row) {
      if (shows(scales[row]))
        totals[row] =
            source_.template dot<typename Tables::Code>(weight_, row, inputs_ + sample * pitch_);
    }
    return true;
  }

  const Product& product_;
  const Weight& weight_;
  const typename Tables::Source& source_;
  const Finish finish_;
  const float largest_scale_;
  const int64_t tiles_, pitch_;
  int64_t first_sample_, end_sample_;
  int parts_, bands_;  // of the units, and of the tiles
  float *inputs_, *sums_;
  double* variances_;  // [part][sample]
  int samples_;
  float coarse_limits_[kRoundSamples];
};

// Workers with samples of their own exchange no sums, but each reads all the codes.
int count_teams(const Product& product, double sample_cycles) {
  const int workers = worker_count(INT32_MAX, product.batch * sample_cycles);
  const bool even = round_up(product.batch, workers) <= 1.25 * product.batch;
  const bool cached = product.weight.offset(product.weight.rows, 0) <= 1 << 20;
  return even && (cached || product.batch >= 4 * workers) ? workers : 1;
}

template <class Tables>
bool multiply_with(Context& context, const Product& product) {
  const Weight& weight = product.weight;
  const Operands<Tables> operands{product, {context, weight}, {context, product}};
  const int count = count_teams(product, sample_cycles<Tables>(weight));
  if (count == 1) return Team(context, operands, 0, product.batch, thread_count()).run();
  std::vector<Team<Tables>> teams;
  teams.reserve(count);
  for (int team = 0; team < count; ++team)
    teams.emplace_back(context, operands, product.batch * team / count,
                       product.batch * (team + 1) / count, 1);
  std::atomic<bool> served = true;
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t team = begin; team < end; ++team) {
      if (!teams[team].run()) served = false;
    }
  });
  return served;
}

}  // namespace

double table_cycles(const Product& product) {
  const Weight& weight = product.weight;
  return with_tables(weight, double{INFINITY}, [&]<class Tables>(std::type_identity<Tables>) {
    return Tables::kSize * weight.unit_columns + product.batch * sample_cycles<Tables>(weight);
  });
}

bool multiply_by_table(Context& context, const Product& product) {
  return with_tables(product.weight, false, [&]<class Tables>(std::type_identity<Tables>) {
    return multiply_with<Tables>(context, product);
  });
}

}  // namespace compresslib::codebook
