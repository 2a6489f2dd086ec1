// Arranges the input in panels, has a kernel multiply them, and writes the sums out.
#include "cpu/codebook_panels.h"

#include <numeric>

#include "cpu/codebook_fused.h"
#include "cpu/codebook_lookup.h"
#include "cpu/codebook_paired.h"
#include "cpu/codebook_strip.h"
#include "cpu/quads.h"

namespace compresslib::codebook {
namespace {

using Range = Split::Range;
using Method = Panels::Method;

constexpr int kRowStep = 16;

// Whether a column of the panel is a run of one plane of the input.
bool reads_planes(const Convolution& convolution) {
  return !convolution.channels_last && convolution.pointwise();
}

// One thread's share. A panel is [unit][piece][vector], and the sums are [row][vector]. The kernel
// lays out its own `entries`, may `adapt` each panel in place, and `multiply` sets the sums.
template <class Kernel>
class Worker {
 public:
  static constexpr int kWidth = Kernel::kWidth, kVectorSamples = kLanes / kWidth;

  struct Shared {
    Shared(Context& context, const Product& product, const StripLayout& strip, const Split& split)
        : product(product),
          strip(strip),
          entries(Kernel::entries(context, product.weight)),
          finish(context, product) {
      const Weight& weight = product.weight;
      const int64_t vectors =
          std::min<int64_t>(Kernel::kPanelVectors, vectors_for(split.most_samples()));
      panel_floats = weight.units * ceil_div(weight.unit_columns, kWidth) * vectors * kLanes;
      sums_floats = std::min<int64_t>(Kernel::kMostRows, round_up(split.most_rows(), kRowStep)) *
                    vectors * kLanes;
    }

    int64_t floats() const {
      return strip.floats() + panel_floats + sums_floats + Kernel::buffer_floats(product.weight) +
             (kWidth > 1 ? product.weight.columns : 0);
    }

    const Product& product;
    const StripLayout& strip;
    const Entries entries;
    const Finish finish;
    int64_t panel_floats, sums_floats;
  };

  static int64_t vectors_for(int64_t samples) {
    return round_up(ceil_div(samples, kVectorSamples), Kernel::kStepVectors);
  }

  static double cycles(const Weight& weight, const StripLayout& strip, int64_t samples,
                       int64_t rows) {
    const int64_t vectors = vectors_for(samples);
    // A long panel is written to L2.
    const double each_vector = strip.convolution.taps() == 1 && weight.columns > 256 ? 8 : 4;
    const double arranging =
        kWidth == 1 ? each_vector * vectors * strip.convolution.taps() *
                          round_up(strip.convolution.channels, 4)
                    : 2. * samples * weight.columns / (strip.convolution.taps() == 1 ? kWidth : 1);
    const int64_t group_rows = weight.rows / strip.convolution.groups;
    const int64_t together = std::min(rows, group_rows);
    const double group = arranging + Kernel::cycles(weight, vectors, round_up(together, 8)) +
                         vectors * (5. * round_up(together, kLanes) + 100);
    const bool staged = kWidth > 1 || !reads_planes(strip.convolution);
    // Padding the entries to the width takes time, and far more once they outgrow L1.
    const double floats = weight.entries() * round_up(weight.unit_columns, kWidth);
    const double entries = Entries::cycles(weight) + 4 * std::max(0., floats - 8192);
    return entries + (staged ? strip.cycles(samples) : 0) + group * ceil_div(rows, group_rows);
  }

  Worker(const Shared& shared, Range samples, float* buffer)
      : shared_(shared),
        weight_(shared.product.weight),
        convolution_(shared.strip.convolution),
        samples_(samples),
        strip_(shared.strip, shared.product, samples.end, buffer),
        spare_(buffer + shared.strip.floats()),
        panel_(spare_ + Kernel::buffer_floats(weight_)),
        sums_(panel_ + shared.panel_floats),
        window_(sums_ + shared.sums_floats) {}

  void run(Range rows) {
    // Panels of even size, since a narrow one makes poor use of its loads.
    const int64_t steps = vectors_for(samples_.size()) / Kernel::kStepVectors;
    const int64_t panels = ceil_div(steps * Kernel::kStepVectors, Kernel::kPanelVectors);
    const int64_t group_rows = weight_.rows / convolution_.groups;
    first_sample_ = samples_.first;
    for (int64_t panel = 0; panel < panels; ++panel, first_sample_ += count_) {
      vectors_ = (steps / panels + (panel < steps % panels)) * Kernel::kStepVectors;
      count_ = std::min<int64_t>(vectors_ * kVectorSamples, samples_.end - first_sample_);
      for (int64_t row = rows.first; row < rows.end;) {
        const int64_t group = row / group_rows, end = std::min(rows.end, (group + 1) * group_rows);
        first_channel_ = group * convolution_.channels;
        arrange();
        Kernel::adapt(weight_, reinterpret_cast<Floats*>(panel_), vectors_);
        for (; row < end; row = std::min(end, row + Kernel::kMostRows)) {
          multiply({row, std::min(end, row + Kernel::kMostRows)});
        }
      }
    }
  }

 private:
  int pitch() const { return vectors_ * kLanes; }

  void arrange() {
    if constexpr (kWidth > 1) return arrange_pieces();
    const int64_t columns = int64_t{weight_.units} * weight_.unit_columns;
    const int64_t filled = count_ == pitch() ? weight_.columns : 0;
    std::fill(panel_ + filled * pitch(), panel_ + columns * pitch(), 0.f);
    if (reads_planes(convolution_)) return arrange_planes();
    for (int done = 0; done < count_; done += kLanes) arrange_windows(done);
  }

  [[gnu::noinline]] void arrange_windows(int done) {
    const float* windows[kLanes];
    const int count = std::min(kLanes, count_ - done), channels = convolution_.channels;
    strip_.locate(first_sample_ + done, count, windows);
    std::fill(windows + count, windows + kLanes, windows[0]);
    const int64_t channel_pitch = int64_t{convolution_.taps()} * pitch();
    shared_.strip.for_each_tap([&](int tap, int64_t offset) {
      offset += first_channel_;
      float* target = panel_ + int64_t{tap} * pitch() + done;
      for (int channel = 0; channel < channels; channel += 4, offset += 4) {
        const auto quads = simd::gather_quads([&](int lane) { return windows[lane] + offset; });
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, target += channel_pitch) {
          if (channel + i < channels) simd::store(target, quads[i]);
        }
      }
    });
  }

  [[gnu::noinline]] void arrange_planes() {
    simd::with_format(weight_.dtype, [&]<class Format>(Format) {
      const auto* input = static_cast<const Format::Bits*>(shared_.product.input);
      const int64_t area = convolution_.output_area(), columns = weight_.columns, stride = pitch();
      for_each_image(
          convolution_, first_sample_, count_, [&](int64_t image, int pixel, int done, int count) {
            const auto* source =
                input + (image * convolution_.all_channels() + first_channel_) * area + pixel;
            for (int64_t column = 0; column < columns; ++column, source += area) {
              simd::widen_run<Format>(source, count, panel_ + column * stride + done);
            }
          });
    });
  }

  [[gnu::noinline]] void arrange_pieces() {
    const int unit_columns = weight_.unit_columns, columns = weight_.columns, stride = pitch();
    std::fill_n(panel_, int64_t{weight_.units} * shared_.entries.pitch / kWidth * stride, 0.f);
    for (int sample = 0; sample < count_; ++sample) {
      const float* values = columns_of(first_sample_ + sample);
      float* target = panel_ + sample * kWidth;
      for (int first = 0; first < columns; first += unit_columns) {
        const int end = std::min(first + unit_columns, columns);
        int column = first;
        for (; column + kWidth <= end; column += kWidth, target += stride) {
          std::memcpy(target, values + column, kWidth * sizeof(float));
        }
        if (column == end) continue;
        simd::widen_run<simd::Single>(values + column, end - column, target);
        target += stride;
      }
    }
  }

  const float* columns_of(int64_t sample) {
    const float* window;
    strip_.locate(sample, 1, &window);
    window += first_channel_;
    const int taps = convolution_.taps(), channels = convolution_.channels;
    if (taps == 1) return window;
    shared_.strip.for_each_tap([&](int tap, int64_t offset) {
      for (int channel = 0; channel < channels; ++channel) {
        window_[channel * taps + tap] = window[offset + channel];
      }
    });
    return window_;
  }

  void multiply(Range rows) {
    with_codes(weight_, [&](const auto* codes) {
      Kernel::multiply(weight_, shared_.entries, codes, rows, reinterpret_cast<Floats*>(panel_),
                       vectors_, reinterpret_cast<Floats*>(sums_),
                       reinterpret_cast<Floats*>(spare_));
    });
    simd::with_format(weight_.dtype, [&]<class Format>(Format) {
      auto* output = static_cast<Format::Bits*>(shared_.product.output);
      convolution_.channels_last ? write_pixels<Format>(rows, output)
                                 : write_planes<Format>(rows, output);
    });
  }

  template <class Format>
  [[gnu::noinline]] void write_pixels(Range rows, Format::Bits* output) const {
    constexpr int kTogether = std::max(1, 4 / kWidth);
    const int64_t stride = pitch(), all_rows = weight_.rows;
    const Finish finish = shared_.finish;
    for (int sample = 0; sample < count_; sample += kTogether) {
      const int count = count_ - sample;
      const float* sums = sums_ + sample * kWidth;
      auto* target = output + (first_sample_ + sample) * all_rows;
      for (int64_t row = rows.first; row < rows.end; row += kLanes, sums += kLanes * stride) {
        Floats totals[kTogether] = {};
#pragma GCC unroll 4
        for (int done = 0; done < kTogether * kWidth; done += 4) {
          const auto quads =
              simd::gather_quads([&](int lane) { return sums + lane * stride + done; });
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) totals[i / kWidth] += quads[i];
        }
#pragma GCC unroll 4
        for (int i = 0; i < kTogether; ++i) {
          if (i >= count) break;
          simd::store_as<Format>(target + i * all_rows + row, finish.rows(row, totals[i]),
                                 rows.end - row);
        }
      }
    }
  }

  template <class Format>
  [[gnu::noinline]] void write_planes(Range rows, Format::Bits* output) const {
    const int64_t area = convolution_.output_area(), stride = pitch();
    const Finish finish = shared_.finish;
    for (int64_t row = 0; kWidth > 1 && row < rows.size(); ++row) {
      float* sums = sums_ + row * stride;
      for (int sample = 0; sample < count_; ++sample) {
        sums[sample] = std::reduce(sums + sample * kWidth, sums + (sample + 1) * kWidth);
      }
    }
    for_each_image(
        convolution_, first_sample_, count_, [&](int64_t image, int pixel, int done, int count) {
          const float* sums = sums_ + done;
          auto* target = output + (image * weight_.rows + rows.first) * area + pixel;
          for (int64_t row = rows.first; row < rows.end; ++row, sums += stride, target += area) {
            for (int i = 0; i < count; i += kLanes) {
              const Floats values = simd::load_as<simd::Single>(sums + i, count - i);
              simd::store_as<Format>(target + i, finish.row(row, values), count - i);
            }
          }
        });
  }

  const Shared& shared_;
  const Weight& weight_;
  const Convolution& convolution_;
  const Range samples_;
  Strip strip_;
  float *spare_, *panel_, *sums_, *window_;
  int64_t first_sample_;
  int count_, vectors_, first_channel_;
};

// Calls body with the type of the worker that a method names.
template <class Body>
void with_worker(Method method, const Body& body) {
  if (method.kernel == Method::lookup) return body(std::type_identity<Worker<Lookup>>{});
  if (method.kernel == Method::paired) return body(std::type_identity<Worker<Paired>>{});
  with_width(method.width, [&](auto width) { body(std::type_identity<Worker<Fused<width()>>>{}); });
}

StripLayout strip_for(const Convolution& convolution, Method method) {
  return {convolution, method.width > 1 ? 1 : kLanes};
}

Panels::Pass plan(const Product& product, const Convolution& convolution, Range samples,
                  Method method) {
  Panels::Pass pass{method};
  const StripLayout strip = strip_for(convolution, method);
  with_worker(method, [&]<class Share>(std::type_identity<Share>) {
    pass.split = Split(samples, Share::vectors_for(1) * Share::kVectorSamples, product.weight.rows,
                       kRowStep, [&](int64_t samples, int64_t rows) {
                         return Share::cycles(product.weight, strip, samples, rows);
                       });
  });
  return pass;
}

Panels::Pass best_fused(const Product& product, const Convolution& convolution, Range samples) {
  Panels::Pass best = plan(product, convolution, samples,
                           {Paired::serves(product.weight) ? Method::paired : Method::fused});
  for (int width = 2; width <= kLanes && samples.size() < 4 * kLanes; width *= 2) {
    const Panels::Pass pass = plan(product, convolution, samples, {Method::fused, width});
    if (pass.split.cycles() < best.split.cycles()) best = pass;
  }
  return best;
}

}  // namespace

Panels::Panels(const Product& product, const Convolution& convolution, Path path, Range samples)
    : product_(product), convolution_(convolution) {
  const auto up_to = [&](int64_t end) {
    return path == Path::table ? plan(product, convolution, {samples.first, end}, {Method::lookup})
                               : best_fused(product, convolution, {samples.first, end});
  };
  bulk_ = up_to(samples.end);
  const int64_t cut = samples.end - samples.size() % (path == Path::table ? 16 : kLanes);
  if (cut == samples.first || cut == samples.end) return;
  constexpr double kPassCycles = 10000;
  const Pass bulk = up_to(cut), tail = best_fused(product, convolution, {cut, samples.end});
  if (bulk.split.cycles() + tail.split.cycles() + kPassCycles < cycles()) {
    bulk_ = bulk, tail_ = tail;
  }
}

void Panels::multiply(Context& context) const {
  run(context, bulk_);
  if (tail_) run(context, *tail_);
}

void Panels::run(Context& context, const Pass& pass) const {
  const StripLayout strip = strip_for(convolution_, pass.method);
  with_worker(pass.method, [&]<class Share>(std::type_identity<Share>) {
    const typename Share::Shared shared(context, product_, strip, pass.split);
    pass.split.run(context, shared.floats(), [&](Range samples, Range rows, float* buffer) {
      Share(shared, samples, buffer).run(rows);
    });
  });
}

}  // namespace compresslib::codebook
