#include "api/codebook.h"

#include <algorithm>
#include <tuple>

#include "ops/convolution.h"
#include "ops/direct.h"

namespace compresslib::codebook {
namespace {

// Positions within a row, and within the codebook, are 32-bit.
constexpr int64_t kMostColumns = 1 << 27;
constexpr int64_t kLongestBlock = 1 << 15;

Weight checked_weight(Call& call, const Tensor& codes, const Tensor& codebook, const Tensor& scales,
                      int64_t columns) {
  STD_TORCH_CHECK(codebook.dim() == 2, "codebook must have shape (centroids, block)");
  const int64_t centroids = codebook.size(0), block = codebook.size(1), rows = scales.numel();
  STD_TORCH_CHECK(1 <= centroids && centroids <= kMostCentroids && 1 <= block &&
                      block <= kLongestBlock && 0 <= columns && columns <= kMostColumns,
                  "no kernel for ", centroids, " centroids of ", block, " values and ", columns,
                  " columns");
  const Layout layout(rows, columns, block, centroids);
  const ScalarType type = codebook.scalar_type();
  const Weight weight{
      layout, floating_dtype(codebook, "codebook"),
      call.data(codes, "codes", layout.wide() ? ScalarType::Short : ScalarType::Byte,
                {layout.tiles(), layout.units, kTileRows}),
      call.data(codebook, "codebook", type, {centroids, block}),
      call.data(scales, "scales", type, {rows})};
  return weight;
}

Tensor decoded(Call& call, const Weight& weight, int taps, ScalarType type) {
  Tensor dense = call.empty({weight.rows, weight.columns}, type);
  if (dense.numel()) decode(call, weight, taps, dense.data_ptr());
  return dense;
}

Tensor decode_op(Tensor codes, Tensor codebook, Tensor scales, int64_t columns, int64_t taps) {
  Call call(codebook);
  codes = aligned(codes);
  const Weight weight = checked_weight(call, codes, codebook, scales, columns);
  STD_TORCH_CHECK(taps >= 1 && columns % taps == 0, taps, " taps do not divide ", columns,
                  " columns");
  return decoded(call, weight, taps, codebook.scalar_type());
}

Tensor embedding_op(Tensor input, Tensor codes, Tensor codebook, Tensor scales, int64_t columns) {
  Call call(input);
  codes = aligned(codes);
  const Weight weight = checked_weight(call, codes, codebook, scales, columns);
  input = call.dense(input);
  const auto* rows = call.data<int64_t>(input, "input", ScalarType::Long, input.sizes());
  Integers shape = input.sizes().vec();
  shape.push_back(columns);
  Tensor output = call.empty(shape, codebook.scalar_type());
  if (output.numel()) decode_rows(call, weight, rows, input.numel(), output.data_ptr());
  return output;
}

std::tuple<Tensor, Tensor> gradient_op(Tensor dense_gradient, Tensor codes, Tensor codebook,
                                       Tensor scales) {
  Call call(codebook);
  STD_TORCH_CHECK(dense_gradient.dim() == 2, "gradient must have shape (rows, columns)");
  codes = aligned(codes);
  const Weight weight = checked_weight(call, codes, codebook, scales, dense_gradient.size(1));
  const ScalarType type = codebook.scalar_type();
  const void* dense = call.data(dense_gradient, "gradient", type, {weight.rows, weight.columns});
  Tensor codebook_gradient = call.empty({weight.centroids, weight.block}, type);
  Tensor scales_gradient = call.empty({weight.rows}, type);
  gradient(call, weight, dense, codebook_gradient.data_ptr(), scales_gradient.data_ptr());
  return {codebook_gradient, scales_gradient};
}

Tensor linear_op(Tensor input, Tensor codes, Tensor codebook, Tensor scales,
                 std::optional<Tensor> bias, int64_t path) {
  Call call(input);
  STD_TORCH_CHECK(input.dim() >= 1, "input must have a dimension");
  std::vector<int64_t> shape(input.sizes().begin(), input.sizes().end());
  codes = aligned(codes);
  const Weight weight = checked_weight(call, codes, codebook, scales, shape.back());
  const ScalarType type = codebook.scalar_type();
  input = call.dense(input);
  const void* input_data = call.data(input, "input", type, shape);
  const void* bias_data = call.data(bias, "bias", type, {weight.rows});
  if (input.numel() && weight.rows) {
    Product product{weight, input.numel() / weight.columns, input_data, bias_data};
    const Path chosen = choose_path(call, product, static_cast<Path>(path));
    if (chosen != Path::library) {
      shape.back() = weight.rows;
      Tensor output = call.empty(shape, type);
      product.output = output.data_ptr();
      multiply(call, product, chosen);
      return output;
    }
  }
  return call_torch("aten::linear", input, decoded(call, weight, 1, type), bias);
}

// Input and output are (N, C, H, W). `channels_last` names the memory format of the output.
Tensor conv2d_op(Tensor input, Tensor codes, Tensor codebook, Tensor scales,
                 std::optional<Tensor> bias, Integers kernel, Integers stride, Integers padding,
                 Integers dilation, int64_t groups, bool channels_last, int64_t path) {
  Call call(input);
  const Convolution convolution = checked_convolution(input.sizes(), scales.numel(), kernel, stride,
                                                      padding, dilation, groups, channels_last);
  const Axis &y = convolution.y, &x = convolution.x;
  codes = aligned(codes);
  const Weight weight = checked_weight(call, codes, codebook, scales,
                                       int64_t{convolution.channels} * convolution.taps());
  const ScalarType type = codebook.scalar_type();
  input = call.dense(input, channels_last);
  const void* input_data = call.data(input, "input", type, input.sizes(), channels_last);
  const void* bias_data = call.data(bias, "bias", type, {weight.rows});
  const Integers shape{convolution.images, weight.rows, y.outputs, x.outputs};
  if (!convolution.images || !weight.rows) return call.empty(shape, type, channels_last);
  Product product{weight, convolution.output_pixels(), input_data, bias_data};
  const Path chosen = choose_path(call, product, convolution, static_cast<Path>(path));
  if (chosen != Path::library) {
    Tensor output = call.empty(shape, type, channels_last);
    product.output = output.data_ptr();
    convolve(call, product, convolution, chosen);
    return output;
  }
  Tensor dense =
      call.empty({weight.rows, convolution.channels, y.kernel, x.kernel}, type, channels_last);
  decode(call, weight, channels_last ? convolution.taps() : 1, dense.data_ptr());
  if (padding[0] != padding[2] || padding[1] != padding[3]) {
    input = torch::stable::pad(input, {0, padding[3] - padding[1], 0, padding[2] - padding[0]});
  }
  padding.resize(2);
  const Tensor result =
      call_torch("aten::conv2d", input, dense, bias, stride, padding, dilation, groups);
  // Torch reads the format from the strides, which say nothing where sizes are 1.
  if (std::ranges::equal(result.strides(), strides_of(shape, channels_last))) return result;
  Tensor output = call.empty(shape, type, channels_last);
  return torch::stable::copy_(output, result);
}

#ifndef COMPRESSLIB_CUDA
// Throws unless the first value is zero. Python takes several times as long to find that out.
Tensor require_leading_zero(Tensor values) {
  STD_TORCH_CHECK(values.numel(), "no value to read");
  const auto* bytes = static_cast<const char*>(values.data_ptr());
  STD_TORCH_CHECK(std::count(bytes, bytes + values.element_size(), 0) == int(values.element_size()),
                  "the first value is not zero");
  return values;
}
#endif

}  // namespace

COMPRESSLIB_KERNELS(library) {
  library.impl("codebook_decode", TORCH_BOX(&decode_op));
  library.impl("codebook_embedding", TORCH_BOX(&embedding_op));
  library.impl("codebook_gradient", TORCH_BOX(&gradient_op));
  library.impl("codebook_linear", TORCH_BOX(&linear_op));
  library.impl("codebook_conv2d", TORCH_BOX(&conv2d_op));
  direct::offer<&embedding_op>("codebook_embedding");
  direct::offer<&linear_op>("codebook_linear");
  direct::offer<&conv2d_op>("codebook_conv2d");
#ifndef COMPRESSLIB_CUDA
  direct::offer<&require_leading_zero>("require_leading_zero");
#endif
}

}  // namespace compresslib::codebook
