// One pass over the logits each way. Long rows are cut into segments of a fixed length, so that a
// few rows keep every thread busy and the result does not depend on the number of threads.
#include <numeric>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/kl_tiles.h"
#include "cpu/parallel.h"

namespace compresslib::kl {
namespace {

using Kl = Formulas<Vector>;
using Part = Kl::Part;

constexpr int64_t kLogitsPerThread = 8192;  // fewer are not worth waking one
constexpr int kFewClasses = 3 * kLanes;     // fewer fill the lanes of one row poorly

// A team of one: each lane keeps to itself.
struct Alone {
  static Floats max(Floats values) { return values; }
  static Floats sum(Floats values) { return values; }
};

bool goes_along_rows(const Problem& problem) {
  return problem.classes >= kFewClasses && problem.class_stride < kLanes;
}

// The lanes of a row that fits one tile share their anchors, and need only be added up.
template <class View>
bool is_short(const Problem& problem) {
  return View::kRows == 1 && problem.classes <= View::kTileClasses;
}

// The values of kLanes rows from `row` on, as far as there are any.
Floats load_rows(const Problem& problem, const float* values, int64_t row) {
  if (row + kLanes <= problem.rows()) return simd::load(values + row);
  Floats rest{};
  std::memcpy(&rest, values + row, (problem.rows() - row) * sizeof(float));
  return rest;
}

void store_rows(const Problem& problem, float* values, int64_t row, Floats lanes) {
  if (row + kLanes <= problem.rows()) return simd::store(values + row, lanes);
  std::memcpy(values + row, &lanes, (problem.rows() - row) * sizeof(float));
}

// Which lanes of a view hold a row that counts.
template <class View>
Ints kept_lanes(const Problem& problem, int64_t row) {
  if (!problem.mask || View::kRows == 1) return simd::splat(-int32_t{problem.keeps(row)});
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
  int views;

  static int64_t segments(const Problem& problem) {
    return std::max<int64_t>(problem.classes / View::kSegmentClasses, 1);
  }

  int64_t row(int view) const { return first_row + view * View::kRows; }

  // Calls body(view, first, count) for the `count` classes from `first` on of each tile.
  template <class Body>
  void each_tile(const Body& body) const {
    for (int64_t first = first_class; first < end_class; first += View::kTileClasses) {
      const int count = std::min<int64_t>(View::kTileClasses, end_class - first);
      for (int view = 0; view < views; ++view) body(view, first, count);
    }
  }

  template <class Body>
  static void run_all(const Problem& problem, const Body& body) {
    const int64_t count = segments(problem), all_views = ceil_div(problem.rows(), View::kRows);
    const int64_t panel =
        std::clamp<int64_t>(all_views * count / thread_count(), 1, View::kPanelViews);
    const int64_t length = problem.classes / count / kLanes * kLanes;
    const int64_t grain = kLogitsPerThread / (problem.classes / count * panel * View::kRows) + 1;
    parallel_for(ceil_div(all_views, panel) * count, grain, [&](int64_t begin, int64_t end) {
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

// A tile of each input.
template <class View>
struct Tiles {
  Floats student[kTileVectors], teacher[kTileVectors];
  int vectors;

  Tiles(const View& student_view, const View& teacher_view, int64_t first, int count)
      : vectors(ceil_div(count, View::kVectorClasses)) {
    student_view.read(first, count, student);
    teacher_view.read(first, count, teacher);
  }
};

template <class View>
Part with_tile(const Kl kl, Part part, const View& student, const View& teacher, int64_t first,
               int count, bool fresh, bool share_anchors) {
  Tiles tiles(student, teacher, first, count);
  View::blank_repeats(count, tiles.student);
  View::blank_repeats(count, tiles.teacher);
  Floats teacher_top = Kl::lowest(), student_top = Kl::lowest();
  for (int vector = 0; vector < tiles.vectors; ++vector) {
    teacher_top = Vector::max(tiles.teacher[vector], teacher_top);
    student_top = Vector::max(tiles.student[vector], student_top);
  }
  if (share_anchors) teacher_top = Lanes::max(teacher_top), student_top = Lanes::max(student_top);
  // Summed apart from the running totals, whose rounding would swallow small terms.
  Part sums = Kl::empty(teacher_top, student_top);
  if (!fresh) {
    part = kl.raised(part, teacher_top, student_top);
    sums.teacher_anchor = part.teacher_anchor, sums.student_anchor = part.student_anchor;
  }
  const Lookahead next_student = student.after(first), next_teacher = teacher.after(first);
  for (int vector = 0; vector < tiles.vectors; ++vector) {
    next_student.fetch(vector);
    next_teacher.fetch(vector);
    kl.add(sums, tiles.teacher[vector], tiles.student[vector]);
  }
  return {sums.teacher_anchor,
          sums.student_anchor,
          sums.teacher_mass + part.teacher_mass,
          sums.student_mass + part.student_mass,
          sums.drift + part.drift,
          sums.excess + part.excess};
}

// Calls done(row, part) for each view of a task.
template <class View, class Done>
void summarize(const Problem& problem, const Kl& kl, const Task<View>& task, const Done& done) {
  View students[View::kPanelViews], teachers[View::kPanelViews];
  Part parts[View::kPanelViews];
  for (int view = 0; view < task.views; ++view) {
    students[view] = View(problem, problem.student, task.row(view));
    teachers[view] = View(problem, problem.teacher, task.row(view));
    parts[view] = Kl::empty();
  }
  task.each_tile([&](int view, int64_t first, int count) {
    if (!keeps_any<View>(problem, task.row(view))) return;
    parts[view] = with_tile(kl, parts[view], students[view], teachers[view], first, count,
                            first == task.first_class, is_short<View>(problem));
  });
  for (int view = 0; view < task.views; ++view) done(task.row(view), parts[view]);
}

// Ends kLanes rows from `row` on.
void finish_rows(const Problem& problem, const Kl& kl, const Part& part, int64_t row, float* loss) {
  const Row<Floats> result = kl.finished(part);
  const Ints kept = kept_lanes<AcrossRows>(problem, row);
  for (int which = 0; which < kStatistics; ++which) {
    store_rows(problem, problem.plane(which), row, kept ? result.statistics[which] : Floats{});
  }
  if (problem.reduced()) return;
  const Floats losses = result[kDivergence] * problem.temperature * problem.temperature;
  store_rows(problem, loss, row, kept ? losses : Floats{});
}

void set_lane(Part& target, int lane, const Part& source) {
  for (Floats Part::* field : {&Part::teacher_anchor, &Part::student_anchor, &Part::teacher_mass,
                               &Part::student_mass, &Part::drift, &Part::excess}) {
    reinterpret_cast<float*>(&(target.*field))[lane] = (source.*field)[0];
  }
}

// One part for the whole of a row's lanes.
Part joined(const Problem& problem, const Kl& kl, const Part& part) {
  if (!is_short<AlongRow>(problem)) return kl.pooled([&](auto visit) { visit(part); }, Lanes{});
  return {part.teacher_anchor,           part.student_anchor,    Lanes::sum(part.teacher_mass),
          Lanes::sum(part.student_mass), Lanes::sum(part.drift), Lanes::sum(part.excess)};
}

template <class View>
void forward_by(Context& context, const Problem& problem, float* loss) {
  const Kl kl(problem.temperature);
  const int64_t segments = Task<View>::segments(problem), groups = ceil_div(problem.rows(), kLanes);
  constexpr bool kAlong = View::kRows == 1;
  if (!kAlong && segments == 1) {
    return Task<View>::run_all(problem, [&](const Task<View>& task) {
      summarize(problem, kl, task,
                [&](int64_t row, const Part& part) { finish_rows(problem, kl, part, row, loss); });
    });
  }
  // For each group of kLanes rows, a part per segment.
  Part* parts = context.scratch<Part>(groups * segments);
  std::fill_n(parts + (groups - 1) * segments, segments, Kl::empty());
  Task<View>::run_all(problem, [&](const Task<View>& task) {
    summarize(problem, kl, task, [&](int64_t row, const Part& part) {
      Part& slot = parts[row / kLanes * segments + task.segment];
      if (kAlong) return set_lane(slot, row % kLanes, joined(problem, kl, part));
      slot = part;
    });
  });
  parallel_for(groups, kLogitsPerThread / (kLanes * segments) + 1, [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const NoSubnormals scope;
    for (int64_t group = begin; group < end; ++group) {
      const Part* first = parts + group * segments;
      const auto each = [&](auto visit) { std::for_each(first, first + segments, visit); };
      finish_rows(problem, kl, segments == 1 ? *first : kl.pooled(each, Alone{}), group * kLanes,
                  loss);
    }
  });
}

template <class View>
void differentiate(const Problem& problem, const Kl kl, const Gradients& gradients,
                   const Task<View>& task) {
  struct State {
    View student, teacher, student_gradient, teacher_gradient;
    Row<Floats> row;
    Floats scale;
    Ints kept;
  } states[View::kPanelViews];
  for (int view = 0; view < task.views; ++view) {
    const int64_t row = task.row(view);
    const auto lanes_of = [&](const float* values) {
      return View::kRows == 1 ? simd::splat(values[row]) : load_rows(problem, values, row);
    };
    State& state = states[view];
    state.student = View(problem, problem.student, row);
    state.teacher = View(problem, problem.teacher, row);
    if (gradients.student.data) state.student_gradient = View(problem, gradients.student, row);
    if (gradients.teacher.data) state.teacher_gradient = View(problem, gradients.teacher, row);
    for (int which = 0; which < kStatistics; ++which) {
      state.row.statistics[which] = lanes_of(problem.plane(which));
    }
    state.scale = problem.reduced() ? simd::splat(gradients.scale(problem, row))
                                    : lanes_of(gradients.upstream) * problem.temperature;
    state.kept = kept_lanes<View>(problem, row);
  }
  task.each_tile([&](int view, int64_t first, int count) {
    const State& state = states[view];
    const bool any = keeps_any<View>(problem, task.row(view));
    const Tiles tiles(state.student, state.teacher, first, any ? count : 0);
    const auto write = [&](const View& target,
                           Floats Kl::Slopes::* side) __attribute__((always_inline)) {
      const Lookahead ahead[] = {state.student.after(first), state.teacher.after(first),
                                 target.after(first)};
      Floats values[kTileVectors];
      if (!any) std::fill_n(values, ceil_div(count, View::kVectorClasses), Floats{});
      for (int vector = 0; vector < tiles.vectors; ++vector) {
        for (const Lookahead& next : ahead) next.fetch(vector);
        const Floats slope =
            kl.slopes(state.row, tiles.teacher[vector], tiles.student[vector]).*side;
        values[vector] = Floats(Ints(slope * state.scale) & state.kept);
      }
      target.write(first, count, values);
    };
    if (gradients.student.data) write(state.student_gradient, &Kl::Slopes::student);
    if (gradients.teacher.data) write(state.teacher_gradient, &Kl::Slopes::teacher);
  });
}

// A large gradient is fresh memory. Faulting it in 4 KiB at a time takes longer than both passes.
void prefer_huge_pages([[maybe_unused]] const Logits& gradient, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t start = reinterpret_cast<intptr_t>(gradient.data);
  const int64_t begin = round_up(start, kHugePage);
  const int64_t end = (start + count * element_bytes(gradient)) / kHugePage * kHugePage;
  if (gradient.data && begin < end)
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class View>
void backward_by(const Problem& problem, const Gradients& gradients) {
  const Kl kl(problem.temperature);
  Task<View>::run_all(problem,
                      [&](const Task<View>& task) { differentiate(problem, kl, gradients, task); });
}

}  // namespace

void forward(Context& context, const Problem& problem, float* loss) {
  const int64_t rows = problem.rows();
  if (rows > 0) {
    (goes_along_rows(problem) ? forward_by<AlongRow> : forward_by<AcrossRows>)(context, problem,
                                                                               loss);
  }
  problem.row_weight() = 1;
  if (!problem.reduced()) return;
  const float* divergences = problem.plane(kDivergence);
  problem.reduce(std::reduce(divergences, divergences + rows, 0.0, std::plus<double>()),
                 problem.mask ? std::count(problem.mask, problem.mask + rows, true) : rows, loss);
}

void backward(Context&, const Problem& problem, const Gradients& gradients) {
  prefer_huge_pages(gradients.student, problem.rows() * problem.classes);
  prefer_huge_pages(gradients.teacher, problem.rows() * problem.classes);
  (goes_along_rows(problem) ? backward_by<AlongRow> : backward_by<AcrossRows>)(problem, gradients);
}

}  // namespace compresslib::kl
