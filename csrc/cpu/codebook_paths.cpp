// The choice between the ways to multiply, by estimates of the cycles that each would take.
#include "cpu/codebook_panels.h"
#include "cpu/codebook_strip.h"
#include "cpu/codebook_winograd.h"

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

double shared_out(double cycles) { return cycles / worker_count(INT32_MAX, cycles); }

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

// Wide images and dilated windows need long strips. Together they may take as much memory as the
// dense convolution does.
bool strips_fit(const Product& product, const Convolution& convolution) {
  const StripLayout strip(convolution, kLanes);
  const double rows = product.weight.rows;
  const double dense = rows * (product.batch + product.weight.columns) +
                       double(convolution.images) * convolution.all_channels() *
                           convolution.y.size * convolution.x.size;
  return double(strip.rows) * strip.row_pitch <= std::max<double>(1 << 20, dense / thread_count());
}

double library_cycles(const Product& product, const Convolution* convolution) {
  const Weight& weight = product.weight;
  const double values = double(weight.rows) * weight.columns;
  const double outputs = double(product.batch) * weight.rows;
  const int size = weight.dtype == Dtype::float32 ? 4 : 2;
  // Large blocks are freshly mapped each time, and torch touches them a small page at a time.
  const auto touching = [&](double count, int least) {
    return count * size < least ? 0 : count * size;
  };
  double uses = product.batch;
  if (convolution && convolution->y.dilation + convolution->x.dilation > 2) {
    uses *= inside(convolution->y) * inside(convolution->x);
  }
  double cycles = values * (2.5 + std::max(1., uses / library_rate(weight.dtype, convolution)));
  cycles += touching(outputs, 32 << 20) + touching(values, 32 << 20) / 4;
  if (!convolution) return 10000 + shared_out(cycles);
  // Torch's convolution copies the weight again, and a planar input and output.
  cycles += 0.5 * values + touching(values, 4 << 20);
  if (!convolution->channels_last)
    cycles += outputs + double(product.batch) * convolution->all_channels();
  return 100000 + shared_out(cycles);
}

Convolution as_rows(const Product& product) { return {product.batch, product.weight.columns}; }

// By tables that are built for each sample on its own.
double one_by_one_cycles(const Product& product, const Convolution& convolution) {
  return convolution.is_linear() ? shared_out(table_cycles(product)) : INFINITY;
}

Path quickest(const Product& product, const Convolution& convolution, double by_library) {
  const double fused = Panels(product, convolution, Path::fused).cycles();
  const double winograd = Winograd(product, convolution).cycles();
  const double table = std::min(one_by_one_cycles(product, convolution),
                                Panels(product, convolution, Path::table).cycles());
  const double least = std::min({fused, winograd, table, by_library});
  if (least == by_library) return Path::library;
  return least == table ? Path::table : least == winograd ? Path::winograd : Path::fused;
}

void compute(Context& context, const Product& product, const Convolution& convolution, Path path) {
  if (path == Path::table) {
    const Panels tables(product, convolution, path);
    if (tables.cycles() < one_by_one_cycles(product, convolution)) return tables.multiply(context);
    if (multiply_by_table(context, product)) return;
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
  if (path != Path::fastest) return path;
  return quickest(product, as_rows(product), library_cycles(product, nullptr));
}

void multiply(Context& context, const Product& product, Path path) {
  compute(context, product, as_rows(product), path);
}

Path choose_path(Context&, const Product& product, const Convolution& convolution, Path path) {
  const Convolution shape = convolution.is_linear() ? as_rows(product) : convolution;
  if (!Panels::serve(product.weight, shape) || !strips_fit(product, shape)) {
    return Path::library;
  }
  if (path != Path::fastest) return path;
  return quickest(product, shape, library_cycles(product, &convolution));
}

void convolve(Context& context, const Product& product, const Convolution& convolution, Path path) {
  compute(context, product, convolution.is_linear() ? as_rows(product) : convolution, path);
}

}  // namespace compresslib::codebook
