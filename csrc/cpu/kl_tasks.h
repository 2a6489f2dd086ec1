// How threads and lanes share the rows. Long rows are cut into segments of a fixed length, so that
// a few rows keep every thread busy and the result does not depend on the number of threads.
#pragma once

#include <algorithm>

#include "api/kl.h"
#include "cpu/kl_vectors.h"
#include "cpu/parallel.h"

namespace compresslib::kl {

constexpr int64_t kLogitsPerThread = 8192;  // fewer are not worth waking one

// The values of kLanes rows from `row` on, as far as there are any.
inline Floats load_rows(const Problem& problem, const float* values, int64_t row) {
  if (row + kLanes <= problem.rows()) return simd::load(values + row);
  Floats rest{};
  std::memcpy(&rest, values + row, (problem.rows() - row) * sizeof(float));
  return rest;
}

inline void store_rows(const Problem& problem, float* values, int64_t row, Floats lanes) {
  if (row + kLanes <= problem.rows()) return simd::store(values + row, lanes);
  std::memcpy(values + row, &lanes, (problem.rows() - row) * sizeof(float));
}

// Which of kLanes rows from `row` on count.
inline Ints kept_lanes(const Problem& problem, int64_t row) {
  if (!problem.mask) return ~Ints{};
  Ints kept{};
  for (int lane = 0; lane < kLanes && row + lane < problem.rows(); ++lane) {
    kept[lane] = -int32_t{problem.mask[row + lane]};
  }
  return kept;
}

template <class View>
bool keeps_any(const Problem& problem, int64_t row) {
  const int64_t end = std::min(row + View::kRows, problem.rows());
  return !problem.mask || std::count(problem.mask + row, problem.mask + end, true) > 0;
}

// One segment of the classes, for a panel of consecutive views.
template <class View>
struct Task {
  int64_t segment, first_row, first_class, end_class;
  int view_count;

  static int64_t segments(const Problem& problem) {
    return std::max<int64_t>(problem.classes / View::kSegmentClasses, 1);
  }

  int views() const { return View::kPanelViews == 1 ? 1 : view_count; }
  int64_t row(int view) const { return first_row + view * View::kRows; }

  // Calls body(view, first, count) for the `count` classes from `first` on of each tile.
  template <class Body>
  void each_tile(const Body& body) const {
    for (int64_t first = first_class; first < end_class; first += View::kTileClasses) {
      const int count = std::min<int64_t>(View::kTileClasses, end_class - first);
      for (int view = 0; view < views(); ++view) body(view, first, count);
    }
  }

  template <class Body>
  static void run_all(const Problem& problem, const Body& body) {
    const int64_t count = segments(problem), all_views = ceil_div(problem.rows(), View::kRows);
    const int64_t panel =
        std::clamp<int64_t>(all_views * count / thread_count(), 1, View::kPanelViews);
    const int64_t length = problem.classes / count / kLanes * kLanes;
    const int64_t grain = kLogitsPerThread / (problem.classes / count * panel * View::kRows) + 1;
    // Flattened, so that vectors stay in registers from one helper to the next.
    parallel_for(ceil_div(all_views, panel) * count, grain,
                 [&](int64_t begin, int64_t end) __attribute__((flatten)) {
                   [[maybe_unused]] const NoSubnormals scope;
                   for (int64_t index = begin; index < end; ++index) {
                     const int64_t segment = index % count, view = index / count * panel;
                     body(Task{segment, view * View::kRows, segment * length,
                               segment + 1 < count ? (segment + 1) * length : problem.classes,
                               static_cast<int>(std::min(panel, all_views - view))});
                   }
                 });
  }
};

}  // namespace compresslib::kl
