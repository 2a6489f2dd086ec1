// One pass over the logits each way, a tile at a time.
#include <numeric>

#include "cpu/kl_tasks.h"
#include "cpu/kl_tiles.h"

namespace compresslib::kl {
namespace {

using Kl = Formulas<Vector>;
using Part = Kl::Part;

constexpr int kMostUnpooled = 128;       // rounding grows with the classes summed before pooling
constexpr int kFewClasses = 2 * kLanes;  // fewer fill the lanes of one row poorly

// A team of one: each lane keeps to itself.
struct Alone {
  static Floats max(Floats values) { return values; }
  static Floats sum(Floats values) { return values; }
};

bool goes_along_rows(const Problem& problem) {
  return problem.classes >= kFewClasses && problem.class_stride < kLanes;
}

// The lanes of a short row share their anchors, and need only be added up.
template <class View>
bool is_short(const Problem& problem) {
  return View::kRows == 1 && problem.classes <= kMostUnpooled;
}

template <class View>
const float* read_tile(const View& view, int64_t first, int count, Buffer& buffer) {
  float* tile = view.place(first, buffer);
  view.read(first, count, tile);
  return tile;
}

// Per lane. Two running maxima, because one would wait on itself.
Floats maxima(const float* tile, int floats) {
  Floats even = Kl::lowest(), odd = Kl::lowest();
  for (int start = 0; start + 2 * kLanes <= floats; start += 2 * kLanes) {
    even = Vector::max(simd::load(tile + start), even);
    odd = Vector::max(simd::load(tile + start + kLanes), odd);
  }
  if (floats / kLanes % 2) {
    even = Vector::max(simd::load(tile + (floats / kLanes - 1) * kLanes), even);
  }
  return Vector::max(simd::load(tile + floats - kLanes), Vector::max(even, odd));
}

template <class View>
Part summarize_tile(const Problem& problem, const Kl kl, int64_t row, int64_t first, int count) {
  const View student_view(problem, problem.student, row);
  const View teacher_view(problem, problem.teacher, row);
  Buffer buffers[2];
  const float* student = read_tile(student_view, first, count, buffers[0]);
  const float* teacher = read_tile(teacher_view, first, count, buffers[1]);
  const int floats = count * View::kRows;
  Floats teacher_top = maxima(teacher, floats), student_top = maxima(student, floats);
  if (is_short<View>(problem)) {
    teacher_top = Lanes::max(teacher_top);
    student_top = Lanes::max(student_top);
  }
  Part part = Kl::empty(teacher_top, student_top);
  Lookahead next_student = student_view.after(first), next_teacher = teacher_view.after(first);
  each_vector(floats, [&](int start, int repeats) {
    next_student.fetch_vector();
    next_teacher.fetch_vector();
    const auto load = [&](const float* tile) {
      if (!repeats) return simd::load(tile + start);
      return lane_numbers() < repeats ? simd::splat(-kInfinity) : simd::load(tile + start);
    };
    kl.add(part, load(teacher), load(student));
  });
  return part;
}

// Calls done(row, part) for each view of a task.
template <class View, class Done>
void summarize(const Problem& problem, const Kl& kl, const Task<View>& task, const Done& done) {
  Part parts[View::kPanelViews];
  std::fill_n(parts, task.views(), Kl::empty());
  task.each_tile([&](int view, int64_t first, int count) {
    if (!keeps_any<View>(problem, task.row(view))) return;
    const Part tile = summarize_tile<View>(problem, kl, task.row(view), first, count);
    const auto both = [&](auto visit) { visit(parts[view]), visit(tile); };
    parts[view] = first == task.first_class ? tile : kl.pooled(both, Alone{});
  });
  for (int view = 0; view < task.views(); ++view) done(task.row(view), parts[view]);
}

// Ends kLanes rows from `row` on.
void finish_rows(const Problem& problem, const Kl& kl, const Part& part, int64_t row, float* loss) {
  const Row<Floats> result = kl.finished(part);
  const Ints kept = kept_lanes(problem, row);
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

// Writes one tile of one input's gradient.
template <Floats Kl::Slopes::* kSide, class View>
void differentiate(const Problem& problem, const Kl kl, const Gradients& gradients,
                   const View& target, int64_t row, int64_t first, int count) {
  Buffer buffers[3];
  float* tile = target.place(first, buffers[0]);
  const int floats = count * View::kRows;
  if (!keeps_any<View>(problem, row)) {
    each_vector(floats, [&](int start, int) { simd::store(tile + start, Floats{}); });
    return target.write(first, count, tile);
  }
  const View student_view(problem, problem.student, row);
  const View teacher_view(problem, problem.teacher, row);
  const float* student = read_tile(student_view, first, count, buffers[1]);
  const float* teacher = read_tile(teacher_view, first, count, buffers[2]);
  const auto lanes_of = [&](const float* values) {
    return View::kRows == 1 ? simd::splat(values[row]) : load_rows(problem, values, row);
  };
  Row<Floats> known;
  for (int which = 0; which < kStatistics; ++which) {
    known.statistics[which] = lanes_of(problem.plane(which));
  }
  const Floats scale = problem.reduced() ? simd::splat(gradients.scale(problem, row))
                                         : lanes_of(gradients.upstream) * problem.temperature;
  const Ints kept = View::kRows == 1 ? ~Ints{} : kept_lanes(problem, row);
  Lookahead ahead[] = {student_view.after(first), teacher_view.after(first), target.after(first)};
  each_vector(floats, [&](int start, int) {
    for (Lookahead& next : ahead) next.fetch_vector();
    const auto slopes = kl.slopes(known, simd::load(teacher + start), simd::load(student + start));
    simd::store(tile + start, Floats(Ints(slopes.*kSide * scale) & kept));
  });
  target.write(first, count, tile);
}

template <class View>
void backward_by(const Problem& problem, const Gradients& gradients) {
  const Kl kl(problem.temperature);
  Task<View>::run_all(problem, [&](const Task<View>& task) {
    task.each_tile([&](int view, int64_t first, int count) {
      const int64_t row = task.row(view);
      if (gradients.student.data) {
        differentiate<&Kl::Slopes::student>(
            problem, kl, gradients, View(problem, gradients.student, row), row, first, count);
      }
      if (gradients.teacher.data) {
        differentiate<&Kl::Slopes::teacher>(
            problem, kl, gradients, View(problem, gradients.teacher, row), row, first, count);
      }
    });
  });
}

}  // namespace

void forward(Context& context, const Problem& problem, float* loss) {
  const int64_t rows = problem.rows();
  if (rows > 0) {
    const auto run = goes_along_rows(problem) ? forward_by<AlongRow> : forward_by<AcrossRows>;
    run(context, problem, loss);
  }
  problem.row_weight() = 1;
  if (!problem.reduced()) return;
  const float* divergences = problem.plane(kDivergence);
  problem.reduce(std::reduce(divergences, divergences + rows, 0.0, std::plus<double>()),
                 problem.mask ? std::count(problem.mask, problem.mask + rows, true) : rows, loss);
}

void backward(Context&, const Problem& problem, const Gradients& gradients) {
  const auto run = goes_along_rows(problem) ? backward_by<AlongRow> : backward_by<AcrossRows>;
  run(problem, gradients);
}

}  // namespace compresslib::kl
