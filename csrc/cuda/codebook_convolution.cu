// A convolution of few pixels, as a product with its unfolded input.
#include "cuda/codebook.cuh"

namespace compresslib::codebook {
namespace {

constexpr int kThreads = 256;
// Beyond this, decoding is a small part of a convolution, and unfolding is not.
constexpr int64_t kMostUnfolded = 1 << 26;

// A thread copies one channel of one window, so that a warp writes one run.
template <class Element>
__global__ __launch_bounds__(kThreads) void unfold_kernel(Convolution convolution,
                                                          const Element* input, Element* windows) {
  const int index = blockIdx.x * kThreads + threadIdx.x, channels = convolution.channels;
  const int sample = index / channels, channel = index % channels;
  if (sample >= convolution.output_pixels()) return;
  const Axis y = convolution.y, x = convolution.x;
  const int64_t area = int64_t{y.size} * x.size;
  const int64_t pixel_step = convolution.channels_last ? channels : 1;
  input += sample / convolution.output_area() * channels * area +
           (convolution.channels_last ? channel : channel * area);
  windows += int64_t{index} * convolution.taps();
  const int top = sample / x.outputs % y.outputs * y.stride - y.before;
  const int left = sample % x.outputs * x.stride - x.before;
  for (int down = 0; down < y.kernel; ++down) {
    for (int across = 0; across < x.kernel; ++across) {
      const int row = top + down * y.dilation, column = left + across * x.dilation;
      const bool inside = 0 <= row && row < y.size && 0 <= column && column < x.size;
      *windows++ = inside ? input[(row * x.size + column) * pixel_step] : Element(0.f);
    }
  }
}

template <class Element>
__global__ __launch_bounds__(kThreads) void planes_kernel(const Element* pixels, int count,
                                                          int rows, int area, Element* planes) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  const int plane = index / area;
  planes[index] = pixels[(plane / rows * area + index % area) * rows + plane % rows];
}

}  // namespace

Path choose_path(Context& context, const Product& product, const Convolution& convolution,
                 Path path) {
  const double by_library = library_cycles(card(context), product, true);
  if (convolution.is_linear()) return quickest_path(card(context), product, path, by_library);
  const int64_t rows = product.weight.rows, columns = product.weight.columns;
  if (convolution.groups > 1 || product.batch > kMostUnfolded / std::max(rows, columns)) {
    return Path::library;
  }
  const bool planar = !convolution.channels_last;
  const double copying = (1 + planar) * kLaunchCycles + 0.5 * product.batch *
                                                            (columns + planar * rows) /
                                                            card(context).multiprocessors;
  return quickest_path(card(context), product, path, by_library - copying);
}

void convolve(Context& context, const Product& product, const Convolution& convolution, Path path) {
  if (convolution.is_linear()) return multiply(context, product, path);
  const Weight& weight = product.weight;
  const bool planar = !convolution.channels_last;
  const int64_t unfolded = product.batch * weight.columns, outputs = product.batch * weight.rows;
  Product flat = product;
  with_element(weight.dtype, [&]<class Element>(Element) {
    Element* windows = context.scratch<Element>(unfolded);
    launch(context, unfold_kernel<Element>,
           {dim3(ceil_div(product.batch * convolution.channels, kThreads)), kThreads}, convolution,
           static_cast<const Element*>(product.input), windows);
    flat.input = windows;
    if (planar) flat.output = context.scratch<Element>(outputs);
    multiply(context, flat, path);
    if (!planar) return;
    launch(context, planes_kernel<Element>, {dim3(ceil_div(outputs, kThreads)), kThreads},
           static_cast<const Element*>(flat.output), outputs, weight.rows,
           convolution.output_area(), static_cast<Element*>(product.output));
  });
}

}  // namespace compresslib::codebook
