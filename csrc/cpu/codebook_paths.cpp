// The choice between the ways to multiply, by estimates of the cycles that each would take.
#include "cpu/codebook_panels.h"
#include "cpu/codebook_phases.h"
#include "cpu/codebook_strip.h"
#include "cpu/codebook_winograd.h"
#include "cpu/local_context.h"

namespace compresslib::codebook {
namespace {

// Multiply-adds that torch's own kernels do in a cycle, roughly.
double library_rate(Dtype dtype, bool convolution) {
#ifdef __AVX512F__
  if (dtype == Dtype::bfloat16 && __builtin_cpu_supports("amx-bf16")) return 256;
  if (dtype == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16")) return 56;
#endif
#ifdef __AVX2__
  if (dtype != Dtype::float32) return 4;
  // MKL, which has the float32 matrix product, uses AVX-512 on Intel's processors alone.
  return convolution || __builtin_cpu_is("intel") ? 1.8 * kLanes : 14;
#else
#ifdef __x86_64__
  // The tier was lowered by hand, and torch's was not.
  if (dtype == Dtype::float32 && __builtin_cpu_supports("avx2")) return 14;
#endif
  return dtype == Dtype::float32 ? 1.8 * kLanes : 2;
#endif
}

// The share of a window's taps that meet the image. Torch skips the others, and ours do not.
double inside(const Axis& axis) {
  double taps = 0;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const double start = tap * axis.dilation - axis.before;
    const double first = std::max(0., -start / axis.stride);
    const double end = std::min<double>(axis.outputs, (axis.size - start) / axis.stride);
    taps += std::max(0., end - first);
  }
  return taps / axis.kernel / axis.outputs;
}

double library_cycles(const Product& product, const Convolution* convolution) {
  const Weight& weight = product.weight;
  const double values = double(weight.rows) * weight.columns;
  const double outputs = double(product.batch) * weight.rows;
  const int size = size_of(weight.dtype);
  // Large blocks are freshly mapped each time, and torch touches them a small page at a time.
  const auto touching = [&](double count, int least) {
    return count * size < least ? 0 : count * size;
  };
  double uses = product.batch;
  if (convolution && convolution->channels_last &&
      convolution->y.dilation + convolution->x.dilation > 2) {
    uses *= inside(convolution->y) * inside(convolution->x);
  }
  // Torch has the outputs in the lanes, filled or not.
  if (!convolution || convolution->groups == 1)
    uses *= double(round_up(weight.rows, kLanes)) / weight.rows;
  if (convolution && convolution->groups > 1 && convolution->channels > 1)
    uses *= std::clamp(double(kLanes) * convolution->groups / weight.rows, 1.25, 3.5);
  // A depthwise product loads an input for each multiplication.
  if (convolution && convolution->groups > 1 && convolution->channels == 1) uses *= 1.5;
  double cycles = values * (2.5 + std::max(1., uses / library_rate(weight.dtype, convolution)));
  cycles += touching(outputs, 32 << 20) + touching(values, 32 << 20) / 4;
  // Its matrix product copies the input into panels, and starts from a copy of the bias.
  if (!convolution)
    return 30000 + shared_out(cycles + 0.5 * (outputs + double(product.batch) * weight.columns));
  // Torch's convolution copies the weight again, and a planar input and output.
  cycles += 0.5 * values + touching(values, 4 << 20);
  const double traffic = outputs + double(product.batch) * convolution->all_channels();
  cycles += (convolution->channels_last ? 0.3 : 2) * traffic;
  return 100000 + shared_out(cycles);
}

Convolution as_rows(const Product& product) { return {product.batch, product.weight.columns}; }

// By tables that are built for each sample on its own.
double one_by_one_cycles(const Product& product, const Convolution& convolution) {
  return convolution.is_linear() ? shared_out(table_cycles(product)) : INFINITY;
}

bool panels_serve(const Product& product, const Convolution& convolution) {
  return convolution.is_linear() || (Panels::serve(product.weight, convolution) &&
                                     StripLayout(convolution, kLanes).fits(product));
}

double winograd_cycles(const Product& product, const Convolution& convolution) {
  if (!Phases::serve(convolution)) return Winograd(product, convolution).cycles();
  const Phases phases(product, convolution);
  return 2 * shared_out(phases.cycles() / 2) + winograd_cycles(phases.product, phases.convolution);
}

// `source` is the convolution that the library would be given, or null for a linear layer.
Path quickest(const Product& product, const Convolution& convolution, const Convolution* source) {
  Path best = Path::library;
  double least = INFINITY;
  const auto consider = [&](Path path, double cycles) {
    if (cycles < least) best = path, least = cycles;
  };
  consider(Path::tiled, tiled_cycles(product, convolution));
  consider(Path::narrow, narrow_cycles(product, convolution));
  // The others take about this long to plan and to set up.
  constexpr double kPlanCycles = 2500;
  if (least < kPlanCycles) return best;
  consider(Path::table, one_by_one_cycles(product, convolution));
  // Panels of one sample gain little on its dot products.
  if (least < (product.batch == 1 && convolution.is_linear() ? 16 : 2) * kPlanCycles) return best;
  least -= kPlanCycles;
  consider(Path::library, library_cycles(product, source));
  if (!panels_serve(product, convolution)) return best;
  consider(Path::table, Panels(product, convolution, Path::table).cycles());
  consider(Path::winograd, winograd_cycles(product, convolution));
  consider(Path::fused, Panels(product, convolution, Path::fused).cycles());
  return best;
}

Path choose(const Product& product, const Convolution& convolution, const Convolution* source,
            Path path) {
  if (path == Path::fastest) return quickest(product, convolution, source);
  const bool serves = path == Path::tiled    ? std::isfinite(tiled_cycles(product, convolution))
                      : path == Path::narrow ? std::isfinite(narrow_cycles(product, convolution))
                                             : panels_serve(product, convolution);
  return serves ? path : Path::library;
}

void compute(Context& context, const Product& product, const Convolution& convolution, Path path) {
  if (path == Path::tiled) return multiply_tiled(context, product, convolution);
  if (path == Path::narrow) return multiply_narrow(context, product);
  if (path == Path::table) {
    const double one_by_one = one_by_one_cycles(product, convolution);
    if (product.batch > 1 || std::isinf(one_by_one)) {
      const Panels tables(product, convolution, path);
      if (tables.cycles() < one_by_one) return tables.multiply(context);
    }
    if (multiply_by_table(context, product)) return;
  } else if (path == Path::winograd && Phases::serve(convolution)) {
    Phases phases(product, convolution);
    phases.split(context);
    LocalContext local;  // since Winograd's path frees its context's scratch
    compute(local, phases.product, phases.convolution, path);
    return phases.join();
  } else if (path == Path::winograd) {
    const Winograd winograd(product, convolution);
    if (std::isfinite(winograd.cycles())) {
      for (const Split::Range pixels : winograd.multiply(context)) {
        context.free_scratch();
        Panels(product, convolution, Path::fused, pixels).multiply(context);
      }
      return;
    }
  }
  Panels(product, convolution, Path::fused).multiply(context);
}

}  // namespace

Path choose_path(Context&, const Product& product, Path path) {
  return choose(product, as_rows(product), nullptr, path);
}

void multiply(Context& context, const Product& product, Path path) {
  compute(context, product, as_rows(product), path);
}

Path choose_path(Context&, const Product& product, const Convolution& convolution, Path path) {
  return choose(product, convolution.is_linear() ? as_rows(product) : convolution, &convolution,
                path);
}

void convolve(Context& context, const Product& product, const Convolution& convolution, Path path) {
  compute(context, product, convolution.is_linear() ? as_rows(product) : convolution, path);
}

}  // namespace compresslib::codebook
