// One pass over the logits each way. A team of threads shares a row: one thread, part of a warp,
// or many warps whose parts a second kernel pools. Nothing is atomic, so results repeat exactly.
#include <algorithm>
#include <bit>

#include "cuda/kl_chunks.cuh"
#include "cuda/ptx.cuh"

namespace compresslib::kl {
namespace {

constexpr int kThreads = 128;
constexpr int kTotalThreads = 512;
constexpr int kTotalRowsPerBlock = 16 * kTotalThreads;
// Rounding grows with the classes that one thread sums before they are pooled.
constexpr int kMostClassesPerThread = 512;
constexpr int kThreadsPerMultiprocessor = 4096;  // several waves, so that the last one is short
constexpr int kFewestLanes = 8;                  // they read whole cache lines
constexpr int kTilesPerLaunch = 4;               // a second launch takes as long as these

struct Scalar {
  using Value = float;
  static __device__ float exp2(float x) { return ptx::exp2(x); }
  static __device__ float log2(float x) { return log2f(x); }
  static __device__ float abs(float x) { return fabsf(x); }
  static __device__ float min(float a, float b) { return fminf(a, b); }
  static __device__ float max(float a, float b) { return fmaxf(a, b); }
};

using Kl = Formulas<Scalar>;
using Part = Kl::Part;

// Neighbouring lanes, a power of two of them.
struct Lanes {
  int count;

  __device__ float max(float value) const {
    return warp_reduce(value, [](float a, float b) { return fmaxf(a, b); }, count);
  }
  __device__ float sum(float value) const { return warp_sum(value, count); }
};

struct Teams {
  int size;
  Lanes lanes;  // the members that pool their parts by shuffles

  constexpr int parts() const { return size / lanes.count; }
};

__device__ void finish_row(const Problem& problem, const Kl& kl, const Part& part, int64_t row,
                           float* loss) {
  const Row<float> result = problem.keeps(row) ? kl.finished(part) : Row<float>{};
#pragma unroll
  for (int which = 0; which < kStatistics; ++which) {
    problem.plane(which)[row] = result.statistics[which];
  }
  if (problem.reduced()) return;
  loss[row] = result[kDivergence] * problem.temperature * problem.temperature;
  if (row == 0) problem.row_weight() = 1;
}

template <class Student, class Teacher>
__device__ Part summarize_share(const Problem& problem, const Kl& kl, const Seat& seat, int team) {
  constexpr int N = kChunkClasses<Student, Teacher>;
  const Student* student = row_of<Student>(problem.student, seat);
  const Teacher* teacher = row_of<Teacher>(problem.teacher, seat);
  const Cuts<N> cuts(problem, student, teacher);
  const int step = team * N;
  Part part = Kl::empty();
  for (int start = cuts.start(seat.member); start < cuts.classes; start += kTileChunks * step) {
    const Tile<Student, Teacher> tile(student, teacher, cuts, start, step);
    float teacher_top = Kl::lowest(), student_top = Kl::lowest();
#pragma unroll
    for (int index = 0; index < kTileChunks * N; ++index) {
      teacher_top = fmaxf(teacher_top, tile.teacher[index / N][index % N]);
      student_top = fmaxf(student_top, tile.student[index / N][index % N]);
    }
    part = kl.raised(part, teacher_top, student_top);
#pragma unroll
    for (int chunk = 0; chunk < kTileChunks; ++chunk) {
      if (start + chunk * step >= cuts.classes) break;
#pragma unroll
      for (int index = 0; index < N; ++index) {
        kl.add(part, tile.teacher[chunk][index], tile.student[chunk][index]);
      }
    }
  }
  return part;
}

template <class Student, class Teacher>
__global__ __launch_bounds__(kThreads) void summarize(Problem problem, Kl kl, Teams teams,
                                                      Part* parts, float* loss) {
  const Seat seat(problem, teams.size);
  Part part = Kl::empty();
  if (seat.exists && problem.keeps(seat.row)) {
    part = summarize_share<Student, Teacher>(problem, kl, seat, teams.size);
  }
  part = kl.pooled([&](auto visit) { visit(part); }, teams.lanes);
  if (!seat.exists || seat.member & (teams.lanes.count - 1)) return;
  if (parts) {
    parts[seat.row * teams.parts() + seat.member / teams.lanes.count] = part;
  } else {
    finish_row(problem, kl, part, seat.row, loss);
  }
}

__global__ __launch_bounds__(kThreads) void pool(Problem problem, Kl kl, const Part* parts,
                                                 int count, Lanes lanes, float* loss) {
  const auto [row, lane] = divide(global_thread(), lanes.count);
  const int end = row < problem.rows() ? count : 0, first = lane;
  const Part* mine = parts + row * count;
  const Part whole = kl.pooled(
      [&](auto visit) {
        for (int index = first; index < end; index += lanes.count) visit(mine[index]);
      },
      lanes);
  if (end && first == 0) finish_row(problem, kl, whole, row, loss);
}

struct Tally {
  double divergence, kept;
};

// Adds up the rows, or else the tallies that an earlier launch of several blocks left.
__global__ __launch_bounds__(kTotalThreads) void total(Problem problem, const Tally* earlier,
                                                       int64_t count, Tally* later, float* loss) {
  Tally tally{};
#pragma unroll 4
  for (int64_t index = global_thread(); index < count; index += gridDim.x * kTotalThreads) {
    tally.divergence += earlier ? earlier[index].divergence : problem.plane(kDivergence)[index];
    tally.kept += earlier ? earlier[index].kept : problem.keeps(index);
  }
  Tally* warps = shared_memory<Tally>();
  tally = {warp_sum(tally.divergence), warp_sum(tally.kept)};
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = tally;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  tally = threadIdx.x < kTotalThreads / kWarp ? warps[threadIdx.x] : Tally{};
  tally = {warp_sum(tally.divergence), warp_sum(tally.kept)};
  if (threadIdx.x > 0) return;
  if (later) {
    later[blockIdx.x] = tally;
  } else {
    problem.reduce(tally.divergence, tally.kept, loss);
  }
}

// A team is large enough for each member to do one tile, but for a chunk that alignment adds.
template <class Student, class Teacher>
__global__ __launch_bounds__(kThreads) void differentiate(Problem problem, Kl kl, int team,
                                                          Gradients gradients) {
  constexpr int N = kChunkClasses<Student, Teacher>;
  const Seat seat(problem, team);
  if (!seat.exists) return;
  const Student* student = row_of<Student>(problem.student, seat);
  const Teacher* teacher = row_of<Teacher>(problem.teacher, seat);
  Student* student_gradient = row_of<Student>(gradients.student, seat);
  Teacher* teacher_gradient = row_of<Teacher>(gradients.teacher, seat);
  const Cuts<N> cuts(problem, student, teacher, student_gradient, teacher_gradient);
  const bool kept = problem.keeps(seat.row);
  // A masked row reads as -inf throughout, whose slopes are zero.
  const float scale = kept ? gradients.scale(problem, seat.row) : 0;
  Row<float> row;
#pragma unroll
  for (int which = 0; which < kStatistics; ++which) {
    row.statistics[which] = problem.plane(which)[seat.row];
  }
  const int step = team * N;
  for (int start = cuts.start(seat.member); start < cuts.classes; start += kTileChunks * step) {
    const Tile<Student, Teacher> tile(student, teacher, cuts, kept ? start : cuts.classes, step);
#pragma unroll
    for (int chunk = 0; chunk < kTileChunks; ++chunk) {
      const int first = start + chunk * step;
      if (first >= cuts.classes) break;
      const auto slopes = [&](int index) {
        return kl.slopes(row, tile.teacher[chunk][index], tile.student[chunk][index]);
      };
      float values[N];
      if (student_gradient) {
#pragma unroll
        for (int index = 0; index < N; ++index) values[index] = scale * slopes(index).student;
        Chunk<Student, N>::store(student_gradient, cuts, first, values);
      }
      if (teacher_gradient) {
#pragma unroll
        for (int index = 0; index < N; ++index) values[index] = scale * slopes(index).teacher;
        Chunk<Teacher, N>::store(teacher_gradient, cuts, first, values);
      }
    }
  }
}

// Calls body with a value of the student's type and one of the teacher's.
template <class Body>
void with_elements(const Problem& problem, const Body& body) {
  with_element(problem.student.dtype, [&](auto student) {
    with_element(problem.teacher.dtype, [&](auto teacher) { body(student, teacher); });
  });
}

Geometry covering(int64_t threads) { return {dim3(ceil_div(threads, kThreads)), kThreads}; }

// The smallest teams of at least `size` whose lanes stay within one warp.
Teams teams_of(const Problem& problem, int64_t size) {
  if (problem.class_stride > 1) return {static_cast<int>(size), {1}};
  const int lanes = std::bit_ceil<uint32_t>(std::min<int64_t>(size, kWarp));
  return {static_cast<int>(round_up(size, lanes)), {lanes}};
}

// Pooling costs about a quarter of a tile, so threads take several tiles if the card stays full.
Teams forward_teams(Context& context, const Problem& problem, int chunk_classes) {
  const int64_t tiles = ceil_div(problem.classes, kTileChunks * chunk_classes);
  const int64_t threads = int64_t{card(context).multiprocessors} * kThreadsPerMultiprocessor;
  const int64_t coalesced = problem.class_stride == 1 ? kFewestLanes : 1;
  int64_t size = std::max({threads / std::max<int64_t>(problem.rows(), 1), coalesced,
                           ceil_div(problem.classes, kMostClassesPerThread)});
  if (problem.class_stride == 1 && tiles <= kTilesPerLaunch * kWarp)
    size = std::min<int64_t>(size, kWarp);
  return teams_of(problem, std::min(size, tiles));
}

void reduce_rows(Context& context, const Problem& problem, float* loss) {
  const auto add_up = [&](int blocks, const Tally* earlier, int64_t count, Tally* later) {
    launch(context, total, {dim3(blocks), kTotalThreads, kTotalThreads / kWarp * sizeof(Tally)},
           problem, earlier, count, later, loss);
  };
  const int blocks = std::min<int64_t>(ceil_div(problem.rows(), kTotalRowsPerBlock), kTotalThreads);
  if (blocks <= 1) return add_up(1, nullptr, problem.rows(), nullptr);
  Tally* tallies = context.scratch<Tally>(blocks);
  add_up(blocks, nullptr, problem.rows(), tallies);
  add_up(1, tallies, blocks, nullptr);
}

}  // namespace

void forward(Context& context, const Problem& problem, float* loss) {
  const Kl kl(problem.temperature);
  const int64_t rows = problem.rows();
  with_elements(problem, [&]<class Student, class Teacher>(Student, Teacher) {
    const Teams teams = forward_teams(context, problem, kChunkClasses<Student, Teacher>);
    Part* parts = teams.parts() > 1 ? context.scratch<Part>(rows * teams.parts()) : nullptr;
    launch(context, summarize<Student, Teacher>, covering(rows * teams.size), problem, kl, teams,
           parts, loss);
    if (!parts) return;
    const Lanes lanes{static_cast<int>(std::bit_ceil<uint32_t>(std::min(teams.parts(), kWarp)))};
    launch(context, pool, covering(rows * lanes.count), problem, kl, parts, teams.parts(), lanes,
           loss);
  });
  if (problem.reduced()) return reduce_rows(context, problem, loss);
  if (rows == 0) fill_bytes(context, problem.statistics, 0, sizeof(float));
}

void backward(Context& context, const Problem& problem, const Gradients& gradients) {
  with_elements(problem, [&]<class Student, class Teacher>(Student, Teacher) {
    const int64_t tiles = ceil_div(problem.classes, kTileChunks * kChunkClasses<Student, Teacher>);
    const int team = teams_of(problem, tiles).size;
    launch(context, differentiate<Student, Teacher>, covering(problem.rows() * team), problem,
           Kl(problem.temperature), team, gradients);
  });
}

}  // namespace compresslib::kl
