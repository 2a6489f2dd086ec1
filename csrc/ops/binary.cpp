#include "api/binary.h"

#include <algorithm>

#include "ops/convolution.h"
#include "ops/direct.h"

namespace compresslib::binary {
namespace {

Input read_input(const Call& call, const Tensor& tensor, const char* name, Shape shape) {
  return {call.data(tensor, name, tensor.scalar_type(), shape), floating_dtype(tensor, name)};
}

Output write_to(const Tensor& tensor) {
  return {tensor.data_ptr(), floating_dtype(tensor, "the output")};
}

Weight read_weight(const Call& call, const Tensor& bits, int64_t columns, const Tensor& scale,
                   const std::optional<Tensor>& bias) {
  Weight weight{nullptr, checked_size(scale.numel(), "the number of outputs"),
                checked_size(columns, "the number of columns")};
  weight.bits =
      call.data<uint32_t>(bits, "bits", ScalarType::Int, {weight.panels(), weight.words(), kPanel});
  weight.scale = read_input(call, scale, "scale", {weight.outputs});
  if (bias) weight.bias = read_input(call, *bias, "bias", {weight.outputs});
  return weight;
}

Tensor dense_linear(const Tensor& input, const Tensor& weight, std::optional<Tensor> bias) {
  if (bias && bias->scalar_type() != input.scalar_type()) {
    bias = torch::stable::to(*bias, input.scalar_type());
  }
  return call_torch("aten::linear", input, weight, bias);
}

Tensor pack_op(Tensor values) {
  Call call(values);
  const int rows = checked_size(values.size(0), "the number of rows");
  const int columns = checked_size(values.size(1), "the number of columns");
  Tensor bits =
      call.empty({ceil_div(rows, kPanel), ceil_div(columns, kWordBits), kPanel}, ScalarType::Int);
  pack(call, read_input(call, values, "values", {rows, columns}), rows, columns,
       static_cast<uint32_t*>(bits.data_ptr()));
  return bits;
}

Tensor unpack_op(Tensor bits, Tensor scale, int64_t columns, ScalarType dtype) {
  Call call(bits);
  const Weight weight = read_weight(call, bits, columns, scale, {});
  Tensor dense = call.empty({weight.outputs, columns}, dtype);
  unpack(call, weight, write_to(dense));
  return dense;
}

Tensor linear_op(Tensor input, Tensor bits, Tensor scale, std::optional<Tensor> bias,
                 bool binary_input, ScalarType dtype) {
  Call call(input);
  input = call.dense(input);
  const Input source = read_input(call, input, "input", input.sizes());
  Integers shape = input.sizes().vec();
  STD_TORCH_CHECK(!shape.empty(), "input must have a dimension");
  const int64_t columns = shape.back();
  bits = aligned(bits);
  const Weight weight = read_weight(call, bits, columns, scale, bias);
  const int64_t rows = input.numel() / columns;
  shape.back() = weight.outputs;
  if (!binary_input) {
    STD_TORCH_CHECK(dtype == input.scalar_type(), "a float input must have the output's type, ",
                    toString(dtype), ", not ", toString(input.scalar_type()));
    if (!stays_packed(call, source.dtype, rows, weight)) {
      return dense_linear(input, unpack_op(bits, scale, columns, dtype), bias);
    }
  }
  Tensor output = call.empty(shape, dtype);
  if (binary_input) {
    xnor(call, source, {rows, weight.columns}, weight, write_to(output));
  } else {
    linear(call, source, rows, weight, output.data_ptr());
  }
  return output;
}

// Input and output are (N, H, W, C) if `channels_last`, else (N, C, H, W). `padding` is
// (top, left, bottom, right).
Tensor conv2d_op(Tensor input, Tensor bits, Tensor scale, std::optional<Tensor> bias,
                 Integers kernel, Integers stride, Integers padding, Integers dilation,
                 int64_t groups, bool channels_last, ScalarType dtype) {
  Call call(input);
  input = call.dense(input);
  STD_TORCH_CHECK(input.dim() == 4, "input must have 4 dimensions, not ", input.dim());
  Integers shape = input.sizes().vec();
  if (channels_last) std::rotate(shape.begin() + 1, shape.begin() + 3, shape.end());
  const Convolution convolution = checked_convolution(shape, scale.numel(), kernel, stride, padding,
                                                      dilation, groups, channels_last);
  const int64_t images = convolution.images;
  const Axis &y = convolution.y, &x = convolution.x;
  const Input source = read_input(call, input, "input", input.sizes());
  bits = aligned(bits);
  const Weight weight =
      read_weight(call, bits, int64_t{convolution.channels} * convolution.taps(), scale, bias);
  Tensor output = channels_last ? call.empty({images, y.outputs, x.outputs, weight.outputs}, dtype)
                                : call.empty({images, weight.outputs, y.outputs, x.outputs}, dtype);
  xnor(call, source, convolution, weight, write_to(output));
  return output;
}

}  // namespace

COMPRESSLIB_KERNELS(library) {
  library.impl("binary_pack", TORCH_BOX(&pack_op));
  library.impl("binary_unpack", TORCH_BOX(&unpack_op));
  library.impl("binary_linear", TORCH_BOX(&linear_op));
  library.impl("binary_conv2d", TORCH_BOX(&conv2d_op));
  direct::offer<&linear_op>("binary_linear");
  direct::offer<&conv2d_op>("binary_conv2d");
}

}  // namespace compresslib::binary
