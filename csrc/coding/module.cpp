// The Python module `compresslib._lib.coding`. It works on NumPy arrays and needs no torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "coding/huffman.h"

namespace {

namespace py = pybind11;
namespace huffman = compresslib::huffman;
using namespace py::literals;

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

template <typename T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

// Runs `work` without the interpreter's lock, and gives its vector to Python.
template <typename Work>
auto unlocked(Work work) {
  decltype(work()) result;
  {
    py::gil_scoped_release released;
    result = work();
  }
  return py::array(result.size(), result.data());
}

}  // namespace

PYBIND11_MODULE(coding, module) {
  module.doc() = "Canonical, length-limited Huffman codes.";
  module.attr("LONGEST_CODE") = huffman::kLongestCode;
  module.attr("WIDEST_SYMBOL") = huffman::kWidestSymbol;
  module.attr("OFFSET_BYTES") = huffman::kOffsetBytes;

  module.def(
      "count_symbols",
      [](const Array<uint16_t>& values, int bits, int group) {
        return unlocked([&] { return huffman::count_symbols(span_of(values), {bits, group}); });
      },
      "values"_a, "bits"_a, "group"_a);
  module.def(
      "code_lengths",
      [](const Array<uint64_t>& counts, int limit) {
        return unlocked([&] { return huffman::code_lengths(span_of(counts), limit); });
      },
      "counts"_a, "limit"_a = huffman::kLongestCode);
  module.def(
      "encode",
      [](const Array<uint16_t>& values, int bits, int group, const Array<uint8_t>& lengths) {
        return unlocked(
            [&] { return huffman::encode(span_of(values), {bits, group}, span_of(lengths)); });
      },
      "values"_a, "bits"_a, "group"_a, "lengths"_a);
  module.def(
      "decode",
      [](const Array<uint8_t>& stream, int bits, int group, const Array<uint8_t>& lengths,
         size_t count) {
        const huffman::Alphabet alphabet(bits, group);
        // Each symbol takes a bit or more, so a claim of too many takes no memory.
        if (count > 8 * span_of(stream).size() * group) {
          throw py::value_error("the Huffman stream is too short for its tensor");
        }
        Array<uint16_t> values(count);
        const std::span output(values.mutable_data(), count);
        {
          py::gil_scoped_release released;
          huffman::decode(span_of(stream), alphabet, span_of(lengths), output);
        }
        return values;
      },
      "stream"_a, "bits"_a, "group"_a, "lengths"_a, "count"_a);
}
