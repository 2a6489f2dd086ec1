// Shows logits of any type and layout as tiles of consecutive floats, so that the arithmetic exists
// once. A vector of a tile holds either one row's classes, or one class of many rows.
#pragma once

#include <algorithm>

#include "api/kl_math.h"
#include "cpu/kl_vectors.h"

namespace compresslib::kl {

using simd::Format;
using simd::with_format;

constexpr int kTileFloats = 64 * kLanes;

// Room for a tile that has to be converted, small enough to stay in the L1 cache.
class Buffer {
 public:
  float* tile() { return floats_ + kLanes; }

 private:
  alignas(64) float floats_[kLanes + kTileFloats];
};

// Calls body(start, repeats) for each vector of a tile. A last, partial one steps back to end with
// the tile, so its first `repeats` lanes were visited before, maybe in the tile before.
template <class Body>
void each_vector(int floats, const Body& body) {
  for (int start = 0; start + kLanes <= floats; start += kLanes) body(start, 0);
  if (const int rest = floats % kLanes) body(floats - kLanes, kLanes - rest);
}

inline int element_bytes(const Logits& logits) { return logits.dtype == Dtype::float32 ? 4 : 2; }

template <class Format>
Floats load_packed(const typename Format::Bits* source) {
  typename Format::Packed packed;
  std::memcpy(&packed, source, sizeof(packed));
  return Format::widen(packed);
}

template <class Format>
void store_packed(typename Format::Bits* target, Floats values) {
  const auto packed = Format::narrow(values);
  std::memcpy(target, &packed, sizeof(packed));
}

template <class Format, class Offset>
Floats gather(const typename Format::Bits* source, const Offset& offset) {
  return Format::widen([&]<size_t... Lane>(std::index_sequence<Lane...>) {
    return typename Format::Packed{source[offset(Lane)]...};
  }(std::make_index_sequence<kLanes>{}));
}

template <class Format, class Offset>
void scatter(typename Format::Bits* target, Floats values, int count, const Offset& offset) {
  const auto packed = Format::narrow(values);
  for (int lane = 0; lane < count; ++lane) target[offset(lane)] = packed[lane];
}

inline Ints lane_numbers() {
  return []<size_t... Lane>(std::index_sequence<Lane...>) {
    return Ints{Lane...};
  }(std::make_index_sequence<kLanes>{});
}

// A later tile. Fetching it during the arithmetic on this one hides the memory's latency.
class Lookahead {
 public:
  Lookahead(const Logits& logits, int64_t offset, int64_t vector_stride)
      : address_(reinterpret_cast<uintptr_t>(logits.data) + offset * element_bytes(logits)),
        step_(vector_stride * element_bytes(logits)) {}

  void fetch_vector() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_));
    address_ += step_;
  }

 private:
  uintptr_t address_;
  int64_t step_;
};

// One row of a tensor, its classes in the lanes. The row has at least kLanes of them.
class AlongRow {
 public:
  static constexpr int kRows = 1;
  static constexpr int kTileClasses = kTileFloats;
  static constexpr int kSegmentClasses = 16384;
  static constexpr int kPanelViews = 1;

  AlongRow(const Problem& problem, const Logits& logits, int64_t row)
      : logits_(&logits),
        offset_(logits.offset(row / problem.inner, row % problem.inner)),
        stride_(problem.class_stride) {}

  // Where the tile that begins at class `first` is: in the tensor itself, if that will do.
  float* place(int64_t first, Buffer& buffer) const {
    return in_place() ? at<Format<Dtype::float32>>(first) : buffer.tile();
  }

  void read(int64_t first, int count, float* tile) const {
    if (in_place()) return;
    with_format(logits_->dtype, [&]<class Format>(Format) {
      const auto* source = at<Format>(first);
      each_vector(count, [=, stride = stride_](int start, int) {
        const auto offset = [&](int lane) { return (start + lane) * stride; };
        simd::store(tile + start, stride == 1 ? load_packed<Format>(source + start)
                                              : gather<Format>(source, offset));
      });
    });
  }

  void write(int64_t first, int count, const float* tile) const {
    if (in_place()) return;
    with_format(logits_->dtype, [&]<class Format>(Format) {
      auto* target = at<Format>(first);
      each_vector(count, [=, stride = stride_](int start, int) {
        const Floats values = simd::load(tile + start);
        if (stride == 1) return store_packed<Format>(target + start, values);
        scatter<Format>(target, values, kLanes, [&](int lane) { return (start + lane) * stride; });
      });
    });
  }

  Lookahead after(int64_t first) const {
    return {*logits_, offset_ + (first + kTileClasses) * stride_, kLanes * stride_};
  }

 private:
  bool in_place() const { return stride_ == 1 && logits_->dtype == Dtype::float32; }

  template <class Format>
  typename Format::Bits* at(int64_t index) const {
    return static_cast<typename Format::Bits*>(logits_->data) + offset_ + index * stride_;
  }

  const Logits* logits_;
  int64_t offset_, stride_;
};

// Consecutive rows of a tensor, one in each lane. Lanes beyond the last row repeat it.
class AcrossRows {
 public:
  static constexpr int kRows = kLanes;
  static constexpr int kTileClasses = 32;
  static constexpr int kSegmentClasses = 2048;
  // Neighbouring views take each tile in turn, because they share cache lines and pages.
  static constexpr int kPanelViews = 256 / kLanes;

  AcrossRows(const Problem& problem, const Logits& logits, int64_t row)
      : logits_(&logits),
        stride_(problem.class_stride),
        rows_(std::min<int64_t>(kLanes, problem.rows() - row)) {
    int64_t outer = row / problem.inner, inner = row % problem.inner;
    packed_ = stride_ > 1 && inner + kLanes <= problem.inner;
    for (int lane = 0; lane < (packed_ ? 1 : kLanes); ++lane) {
      offsets_[lane] = logits.offset(outer, inner);
      if (lane + 1 < rows_ && ++inner == problem.inner) inner = 0, ++outer;
    }
  }

  float* place(int64_t, Buffer& buffer) const { return buffer.tile(); }

  void read(int64_t first, int count, float* tile) const {
    with_format(logits_->dtype, [&, stride = stride_, packed = packed_]<class Format>(Format) {
      const auto* source = at<Format>(first);
      for (int vector = 0; vector < count; ++vector, source += stride) {
        simd::store(tile + vector * kLanes,
                    packed ? load_packed<Format>(source + offsets_[0])
                           : gather<Format>(source, [&](int lane) { return offsets_[lane]; }));
      }
    });
  }

  void write(int64_t first, int count, const float* tile) const {
    with_format(logits_->dtype, [&, stride = stride_, packed = packed_]<class Format>(Format) {
      auto* target = at<Format>(first);
      for (int vector = 0; vector < count; ++vector, target += stride) {
        const Floats values = simd::load(tile + vector * kLanes);
        if (packed) {
          store_packed<Format>(target + offsets_[0], values);
        } else {
          scatter<Format>(target, values, rows_, [&](int lane) { return offsets_[lane]; });
        }
      }
    });
  }

  Lookahead after(int64_t first) const {
    if (stride_ == 1) return {*logits_, offsets_[kLanes - 1] + kTileFloats, kLanes};
    // Memory runs on into the next tile if a panel spans the inner axes, and else along them.
    const int64_t ahead = stride_ <= kPanelViews * kLanes ? kTileClasses * stride_ : 32;
    return {*logits_, offsets_[0] + first * stride_ + ahead, stride_};
  }

 private:
  template <class Format>
  typename Format::Bits* at(int64_t index) const {
    return static_cast<typename Format::Bits*>(logits_->data) + index * stride_;
  }

  const Logits* logits_;
  int64_t stride_;
  int rows_;
  bool packed_;
  int64_t offsets_[kLanes];
};

}  // namespace compresslib::kl
