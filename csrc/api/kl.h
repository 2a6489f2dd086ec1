// T² KL(softmax(teacher / T) ‖ softmax(student / T)) and its gradients.
#pragma once

#include "api/context.h"

namespace compresslib::kl {

enum class Reduction { none, mean, sum };

constexpr int64_t kMostClasses = int64_t{1} << 30;

// Class c of row (o, i) is element o * outer_stride + i * inner_stride + c * Problem::class_stride.
struct Logits {
  void* data;
  Dtype dtype;
  int64_t outer_stride, inner_stride;

  constexpr int64_t offset(int64_t outer, int64_t inner) const {
    return outer * outer_stride + inner * inner_stride;
  }
};

// What the forward pass keeps of each row. The gradient needs nothing else but the logits.
enum Statistic { kTeacherAnchor, kStudentAnchor, kLogMass, kLogRatio, kDivergence, kStatistics };

struct Problem {
  Logits student, teacher;
  int64_t outer, inner, classes;
  // Either 1, or `inner`, and then every inner_stride is 1.
  int64_t class_stride;
  const bool* mask;  // per row; null keeps all
  float temperature;
  Reduction reduction;
  // A plane of rows() values per Statistic, then the weight of one row in a mean or sum.
  float* statistics;

  constexpr int64_t rows() const { return outer * inner; }
  constexpr bool reduced() const { return reduction != Reduction::none; }
  constexpr bool keeps(int64_t row) const { return !mask || mask[row]; }
  constexpr float* plane(int statistic) const { return statistics + statistic * rows(); }
  constexpr float& row_weight() const { return *plane(kStatistics); }

  // Ends a mean or sum, given the total divergence of the `kept` rows.
  constexpr void reduce(double total, double kept, float* loss) const {
    const double weight = reduction == Reduction::mean && kept > 0 ? 1 / kept : 1;
    row_weight() = weight;
    *loss = total * weight * temperature * temperature;
  }
};

struct Gradients {
  const float* upstream;    // shaped like the loss
  Logits student, teacher;  // laid out alike; null data where none is wanted

  // The factor in front of a row's gradient: T² from the loss, and 1 / T from the logits.
  constexpr float scale(const Problem& problem, int64_t row) const {
    return problem.temperature *
           (problem.reduced() ? *upstream * problem.row_weight() : upstream[row]);
  }
};

// Fills problem.statistics, and `loss`: one value, or one per row without a reduction.
void forward(Context& context, const Problem& problem, float* loss);
void backward(Context& context, const Problem& problem, const Gradients& gradients);

}  // namespace compresslib::kl
