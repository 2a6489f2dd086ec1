#include "cpu/codebook_phases.h"

namespace compresslib::codebook {
namespace {

Convolution undilated(Convolution convolution) {
  for (Axis* axis : {&convolution.y, &convolution.x}) {
    convolution.images *= axis->dilation;
    const int outputs = ceil_div(axis->outputs, axis->dilation);
    *axis = {.size = outputs + axis->kernel - 1, .kernel = axis->kernel, .outputs = outputs};
  }
  return convolution;
}

double copying_cycles(const Convolution& phases, int64_t channels) {
  const double values = double(phases.images) * phases.y.size * phases.x.size * channels;
  return values * (phases.channels_last ? 0.5 + 15. / channels : 1.5);
}

// Copies `count` cells of `size` bytes, which lie the given numbers of cells apart.
void copy_cells(char* target, int64_t target_step, const char* source, int64_t source_step,
                int count, int64_t size) {
  const auto copy = [=](int64_t size) __attribute__((always_inline)) {
    for (int i = 0; i < count; ++i)
      std::memcpy(target + i * target_step * size, source + i * source_step * size, size);
  };
  size == 4 ? copy(4) : size == 2 ? copy(2) : copy(size);
}

}  // namespace

Phases::Phases(const Product& whole, const Convolution& dilated)
    : convolution(undilated(dilated)), product(whole), whole_(whole), dilated_(dilated) {
  product.batch = convolution.output_pixels();
}

double Phases::cycles() const {
  return copying_cycles(convolution, convolution.all_channels()) +
         copying_cycles(convolution, product.weight.rows);
}

// Between the inputs, or if it joins between the outputs.
template <bool kJoins>
void Phases::copy(char* phases, char* images, int channels) const {
  const auto extent = [](const Axis& axis) { return kJoins ? axis.outputs : axis.size; };
  const Axis &y = dilated_.y, &x = dilated_.x;
  const int64_t planes = convolution.channels_last ? 1 : channels;
  const int64_t cell = size_of(product.weight.dtype) * channels / planes;
  const int height = extent(convolution.y), width = extent(convolution.x);
  const int workers = worker_count(INT32_MAX, copying_cycles(convolution, channels));
  share_out(workers, convolution.images * planes, [&](int, int64_t begin, int64_t end) {
    for (int64_t sheet = begin; sheet < end; ++sheet) {
      const int64_t phase = sheet / planes, image = phase / x.dilation / y.dilation;
      const int64_t top = phase / x.dilation % y.dilation - (kJoins ? 0 : y.before);
      const int64_t left = phase % x.dilation - (kJoins ? 0 : x.before);
      const auto cells_before = [&](int64_t column) {
        return std::min<int64_t>(width, ceil_div(std::max<int64_t>(0, column - left), x.dilation));
      };
      const int first = cells_before(0), count = cells_before(extent(x)) - first;
      char* line = phases + sheet * height * width * cell;
      if (!kJoins) std::memset(line, 0, int64_t{height} * width * cell);
      for (int64_t i = 0, row = top; i < height; ++i, row += y.dilation, line += width * cell) {
        if (row < 0 || row >= extent(y)) continue;
        const int64_t lines = (image * planes + sheet % planes) * extent(y) + row;
        char* spread = images + (lines * extent(x) + left + int64_t{first} * x.dilation) * cell;
        kJoins ? copy_cells(spread, x.dilation, line + first * cell, 1, count, cell)
               : copy_cells(line + first * cell, 1, spread, x.dilation, count, cell);
      }
    }
  });
}

void Phases::split(Context& context) {
  const int64_t size = size_of(product.weight.dtype), channels = convolution.all_channels();
  char* input = context.scratch<char>(convolution.images * convolution.y.size * convolution.x.size *
                                      channels * size);
  copy<false>(input, static_cast<char*>(const_cast<void*>(whole_.input)), channels);
  product.input = input;
  product.output = context.scratch<char>(product.batch * product.weight.rows * size);
}

void Phases::join() const {
  copy<true>(static_cast<char*>(product.output), static_cast<char*>(whole_.output),
             product.weight.rows);
}

}  // namespace compresslib::codebook
