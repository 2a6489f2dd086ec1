// Moves logits of any type and layout to and from float32 tiles that stay in the L1 cache, so that
// the arithmetic exists once. A vector holds either one row's classes, or one class of many rows.
#pragma once

#include <algorithm>

#include "api/kl_math.h"
#include "cpu/kl_vectors.h"

namespace compresslib::kl {

constexpr int kTileVectors = 64;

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

// The start of a later tile. Fetching it during the arithmetic on this one hides its latency.
struct Lookahead {
  uintptr_t address;
  int64_t step;

  Lookahead(const Logits& logits, int64_t offset, int64_t vector_stride) {
    const int bytes = element_bytes(logits);
    address = reinterpret_cast<uintptr_t>(logits.data) + offset * bytes;
    step = vector_stride * bytes;
  }

  void fetch(int vector) const {
    __builtin_prefetch(reinterpret_cast<const void*>(address + vector * step), 0, 2);
  }
};

// One row of a tensor, its classes in the lanes. The row has at least kLanes of them.
class AlongRow {
 public:
  static constexpr int kRows = 1, kVectorClasses = kLanes;
  static constexpr int kTileClasses = kTileVectors * kLanes;
  static constexpr int kSegmentClasses = 512 * kLanes;
  static constexpr int kPanelViews = 1;

  AlongRow() = default;
  AlongRow(const Problem& problem, const Logits& logits, int64_t row)
      : logits_(&logits),
        offset_(logits.offset(row / problem.inner, row % problem.inner)),
        stride_(problem.class_stride) {}

  // Reads `count` classes from `first` on. A last, partial vector steps back to end with them.
  void read(int64_t first, int count, Floats* tile) const {
    with_format(logits_->dtype, [&, stride = stride_]<class Format>(Format) {
      const auto* source = at<Format>(first);
      each_vector(count, [&](int vector, int start) {
        tile[vector] = stride == 1 ? load_packed<Format>(source + start)
                                   : gather<Format>(source + start * stride,
                                                    [&](int lane) { return lane * stride; });
      });
    });
  }

  void write(int64_t first, int count, const Floats* tile) const {
    with_format(logits_->dtype, [&, stride = stride_]<class Format>(Format) {
      auto* target = at<Format>(first);
      each_vector(count, [&](int vector, int start) {
        if (stride == 1) return store_packed<Format>(target + start, tile[vector]);
        scatter<Format>(target + start * stride, tile[vector], kLanes,
                        [&](int lane) { return lane * stride; });
      });
    });
  }

  // Puts -inf where `read` repeated a class.
  static void blank_repeats(int count, Floats* tile) {
    if (count % kLanes == 0) return;
    Floats& last = tile[count / kLanes];
    last = lane_numbers() < kLanes - count % kLanes ? simd::splat(-kInfinity) : last;
  }

  Lookahead after(int64_t first) const {
    return {*logits_, offset_ + (first + kTileClasses) * stride_, kLanes * stride_};
  }

 private:
  template <class Format>
  typename Format::Bits* at(int64_t index) const {
    return static_cast<typename Format::Bits*>(logits_->data) + offset_ + index * stride_;
  }

  template <class Body>
  static void each_vector(int count, const Body& body) {
    for (int vector = 0; vector < count / kLanes; ++vector) body(vector, vector * kLanes);
    if (count % kLanes) body(count / kLanes, count - kLanes);
  }

  const Logits* logits_;
  int64_t offset_, stride_;
};

// Consecutive rows of a tensor, one in each lane. Lanes beyond the last row repeat it.
class AcrossRows {
 public:
  static constexpr int kRows = kLanes, kVectorClasses = 1;
  static constexpr int kTileClasses = 32;
  static constexpr int kSegmentClasses = 512;
  // Neighbouring views take each tile in turn, because they share cache lines and pages.
  static constexpr int kPanelViews = 256 / kLanes;

  AcrossRows() = default;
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

  void read(int64_t first, int count, Floats* tile) const {
    with_format(logits_->dtype, [&]<class Format>(Format) {
      const auto* source = at<Format>(first);
      for (int vector = 0; vector < count; ++vector, source += stride_) {
        tile[vector] = packed_ ? load_packed<Format>(source + offsets_[0])
                               : gather<Format>(source, [&](int lane) { return offsets_[lane]; });
      }
    });
  }

  void write(int64_t first, int count, const Floats* tile) const {
    with_format(logits_->dtype, [&]<class Format>(Format) {
      auto* target = at<Format>(first);
      for (int vector = 0; vector < count; ++vector, target += stride_) {
        if (packed_) {
          store_packed<Format>(target + offsets_[0], tile[vector]);
        } else {
          scatter<Format>(target, tile[vector], rows_, [&](int lane) { return offsets_[lane]; });
        }
      }
    });
  }

  static void blank_repeats(int, Floats*) {}

  Lookahead after(int64_t first) const {
    if (stride_ == 1) return {*logits_, offsets_[kLanes - 1] + kTileClasses * kLanes, kLanes};
    return {*logits_, offsets_[0] + first * stride_ + 2 * kLanes, stride_};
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
