// The choice between the ways to multiply, by estimates of the cycles that each would take.
#include "cpu/codebook_panels.h"
#include "cpu/codebook_strip.h"
#include "cpu/codebook_winograd.h"

namespace compresslib::codebook {
namespace {

// Only images so large that decoding is no part of the time need a longer strip.
constexpr int64_t kLongestStrip = 16 << 20;

// Multiply-adds that torch's own kernels do in a cycle, roughly.
double library_rate(Dtype dtype, bool convolution) {
#ifdef __AVX2__
  if (dtype == Dtype::bfloat16 && __builtin_cpu_supports("amx-bf16")) return 256;
  if (dtype == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16")) return 56;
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

double library_cycles(const Product& product, const Convolution* convolution) {
  const Weight& weight = product.weight;
  const double values = double(weight.rows) * weight.columns;
  const double outputs = double(product.batch) * weight.rows;
  const int size = weight.dtype == Dtype::float32 ? 4 : 2;
  // Large blocks are freshly mapped each time, and torch touches them a small page at a time.
  const auto touching = [&](double count, int least) {
    return count * size < least ? 0 : count * size;
  };
  double cycles =
      values * (2.5 + std::max(1., product.batch / library_rate(weight.dtype, convolution)));
  cycles += touching(outputs, 32 << 20) + touching(values, 32 << 20) / 4;
  if (!convolution) return 10000 + shared_out(cycles);
  // Torch's convolution copies the weight again, and a planar input and output.
  cycles += 0.5 * values + touching(values, 4 << 20);
  if (!convolution->channels_last)
    cycles += outputs + double(product.batch) * convolution->all_channels();
  return 100000 + shared_out(cycles);
}

bool compute(Context& context, const Product& product, const Convolution& convolution, Path path,
             double by_library) {
  if (path == Path::library) return false;
  const auto allowed = [&](Path other, double cycles) {
    return path == Path::fastest || path == other ? cycles : INFINITY;
  };
  const Panels fused(product, convolution, Path::fused), tables(product, convolution, Path::table);
  const Winograd winograd(product, convolution);
  const bool linear = convolution.is_linear();
  const double one_by_one =
      linear ? allowed(Path::table, shared_out(table_cycles(product))) : INFINITY;
  const double in_lanes = allowed(Path::table, tables.cycles());
  const double least = std::min({one_by_one, in_lanes, allowed(Path::winograd, winograd.cycles()),
                                 allowed(Path::fused, fused.cycles())});
  if (allowed(Path::library, by_library) < least) return false;
  if (std::isfinite(least)) {
    if (least == one_by_one && multiply_by_table(context, product)) return true;
    if (least == winograd.cycles() && winograd.multiply(context)) return true;
  }
  (std::isfinite(least) && least == in_lanes ? tables : fused).multiply(context);
  return true;
}

}  // namespace

bool multiply(Context& context, const Product& product, Path path) {
  return compute(context, product, {product.batch, product.weight.columns}, path,
                 library_cycles(product, nullptr));
}

bool convolve(Context& context, const Product& product, const Convolution& convolution, Path path) {
  const double by_library = library_cycles(product, &convolution);
  if (convolution.is_linear()) {
    return compute(context, product, {product.batch, product.weight.columns}, path, by_library);
  }
  if (!Panels::serve(product.weight, convolution)) return false;
  const StripLayout strip(convolution, kLanes);
  if (strip.rows > kLongestStrip / strip.row_pitch) return false;
  return compute(context, product, convolution, path, by_library);
}

}  // namespace compresslib::codebook
