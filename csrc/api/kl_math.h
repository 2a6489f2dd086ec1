// The arithmetic of the KL kernels, written once for a CUDA thread and for a CPU vector.
// docs/kernels/kl.md derives it.
#pragma once

#include <cfloat>
#include <limits>

#include "api/kl.h"

#ifdef __CUDACC__
#define KL_INLINE __device__ __forceinline__
#else
#define KL_INLINE inline __attribute__((always_inline))
#endif

namespace compresslib::kl {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// Logits are scaled down by this on the way in, which is exact and costs nothing. Sums of their
// differences then cannot overflow, even where classes are masked with the lowest finite value.
constexpr float kShrink = 0x1p-32f;

// Below this log-ratio a series replaces differences of exponentials, which would cancel.
constexpr float kNear = 0.25f;

// Some of a row's classes. Each has masses p = exp(teacher - teacher_anchor) and
// q = exp(student - student_anchor) at the temperature, and the log-ratio u = log(q / p).
template <class Value>
struct Summary {
  Value teacher_anchor, student_anchor;  // shrunk logits
  Value teacher_mass, student_mass;      // Σ p and Σ q
  Value drift;                           // Σ p u, in shrunk logits; not finite if the KL is not
  Value excess;                          // Σ p (exp(u) - 1 - u), likewise; no term is negative
};

template <class Value>
struct Row {
  Value statistics[kStatistics];

  KL_INLINE Value operator[](Statistic which) const { return statistics[which]; }
};

// Math gives a Value, with exp2, log2 and abs, and min and max that pass over a NaN first argument.
template <class Math>
class Formulas {
 public:
  using Value = typename Math::Value;
  using Part = Summary<Value>;

  explicit constexpr Formulas(float temperature)
      : nat_(temperature * kShrink), to_nats_(1 / nat_), to_bits_(kLog2E / nat_) {}

  // Where a running maximum of logits starts: finite, so that -inf minus it is not NaN.
  static KL_INLINE Value lowest() { return constant(-FLT_MAX); }

  static KL_INLINE Part empty(Value teacher_top = lowest(), Value student_top = lowest()) {
    return {teacher_top * kShrink, student_top * kShrink, Value{}, Value{}, Value{}, Value{}};
  }

  // Lifts the anchors, so that logits up to these maxima can be added.
  KL_INLINE Part raised(const Part& part, Value teacher_top, Value student_top) const {
    return moved(part, Math::max(teacher_top * kShrink, part.teacher_anchor),
                 Math::max(student_top * kShrink, part.student_anchor));
  }

  // Takes in one class, whose logits are at most the anchors. Two -inf logits change nothing.
  KL_INLINE void add(Part& part, Value teacher, Value student) const {
    const Gaps gaps(teacher, student, part.teacher_anchor, part.student_anchor);
    const Value p = Math::exp2(gaps.teacher * to_bits_), q = Math::exp2(gaps.student * to_bits_);
    const Value u = gaps.difference * to_nats_, drift = p * gaps.difference;
    part.teacher_mass += p;
    part.student_mass += q;
    part.drift += drift;
    part.excess += Math::abs(u) < kNear ? drift * curvature(u) : (q - p) * nat_ - drift;
  }

  // Joins the parts that `each(visit)` visits, here and in the other members of a team. The new
  // anchors make the two masses equal, so that the excess is the KL itself and nothing cancels.
  template <class Each, class Team>
  KL_INLINE Part pooled(const Each& each, const Team& team) const {
    Part all = empty();
    each([&](const Part& part) {
      all.teacher_anchor = Math::max(part.teacher_anchor, all.teacher_anchor);
      all.student_anchor = Math::max(part.student_anchor, all.student_anchor);
    });
    all.teacher_anchor = team.max(all.teacher_anchor);
    all.student_anchor = team.max(all.student_anchor);

    Value student_mass{};
    each([&](const Part& part) {
      const Part level = moved(part, all.teacher_anchor, all.student_anchor);
      all.teacher_mass += level.teacher_mass;
      student_mass += level.student_mass;
    });
    all.teacher_mass = team.sum(all.teacher_mass);
    student_mass = team.sum(student_mass);
    const Value bits = Math::log2(student_mass / all.teacher_mass);
    // Equal logits keep equal anchors whatever the rounding, and so give exactly zero.
    const Value shift = Math::abs(bits) > 1e-4f ? bits * (kLn2 * nat_) : Value{};
    all.student_anchor += student_mass * all.teacher_mass > 0 ? shift : Value{};

    each([&](const Part& part) {
      const Part level = moved(part, all.teacher_anchor, all.student_anchor);
      all.student_mass += level.student_mass;
      all.drift += level.drift;
      all.excess += level.excess;
    });
    all.student_mass = team.sum(all.student_mass);
    all.drift = team.sum(all.drift);
    all.excess = team.sum(all.excess);
    return all;
  }

  // The statistics of a whole row. A long one must have been pooled.
  KL_INLINE Row<Value> finished(const Part& row) const {
    const Value share = 1 / row.teacher_mass;
    const Value drift = row.drift * share * to_nats_, excess = row.excess * share * to_nats_;
    // The masses' ratio is 1 + r, whose logarithm is 2 atanh(z) = 2 z + tail.
    const Value r = drift + excess, z = r / (2 + r), z2 = z * z;
    const Value tail = z * z2 * (2.f / 3 + z2 * (2.f / 5 + z2 * (2.f / 7)));
    const auto near = Math::abs(drift) + excess < kNear;
    Value log_ratio = near ? 2 * z + tail : Math::log2(row.student_mass * share) * kLn2;
    Value divergence = Math::max(near ? excess - (r * z - tail) : log_ratio - drift, Value{});
    divergence = Math::abs(drift) <= FLT_MAX ? divergence : constant(kInfinity);
    // A NaN or +inf logit, or no finite one, leaves no distribution.
    const auto defined = row.teacher_mass * row.student_mass > 0;
    return {{row.teacher_anchor, row.student_anchor, Math::log2(row.teacher_mass),
             defined ? log_ratio : constant(kNaN), defined ? divergence : constant(kNaN)}};
  }

  struct Slopes {
    Value student, teacher;
  };

  // The derivatives of a row's KL by one class's two logits, each divided by the temperature.
  KL_INLINE Slopes slopes(const Row<Value>& row, Value teacher, Value student) const {
    const Gaps gaps(teacher, student, row[kTeacherAnchor], row[kStudentAnchor]);
    const Value p = Math::exp2(gaps.teacher * to_bits_ - row[kLogMass]);
    const Value q = Math::exp2(gaps.student * to_bits_ - (row[kLogMass] + row[kLogRatio] * kLog2E));
    const Value u = gaps.difference * to_nats_ - row[kLogRatio], linear = p * u;
    return {Math::abs(u) < kNear ? linear * curvature(u) + linear : q - p,
            p * (row[kLogRatio] - row[kDivergence]) - p * gaps.difference * to_nats_};
  }

 private:
  // How far a class's logits lie below their anchors.
  struct Gaps {
    Value teacher, student;
    Value difference;  // finite where the teacher is -inf, so that a mass of zero erases it

    KL_INLINE Gaps(Value teacher_logit, Value student_logit, Value teacher_anchor,
                   Value student_anchor)
        : teacher(teacher_logit * kShrink - teacher_anchor),
          student(student_logit * kShrink - student_anchor),
          difference(Math::min(student - teacher, constant(FLT_MAX))) {}
  };

  static KL_INLINE Value constant(float value) { return value - Value{}; }

  // (exp(u) - 1 - u) / u, to 3e-6 for |u| < kNear. The third coefficient absorbs the fifth term.
  static KL_INLINE Value curvature(Value u) {
    return u * (1.f / 2 + u * (1.f / 6 + u * (0.041739f + u * (1.f / 120))));
  }

  // The same classes, measured from other anchors: every log-ratio grows by the same u.
  KL_INLINE Part moved(const Part& part, Value teacher_anchor, Value student_anchor) const {
    const Value teacher_gap = part.teacher_anchor - teacher_anchor;
    const Value student_gap = part.student_anchor - student_anchor;
    const Value teacher_factor = Math::exp2(teacher_gap * to_bits_);
    const Value student_factor = Math::exp2(student_gap * to_bits_);
    const Value p = part.teacher_mass * teacher_factor, q = part.student_mass * student_factor;
    const Value difference = student_gap - teacher_gap, u = difference * to_nats_;
    const Value old_drift = part.drift * teacher_factor, drift = old_drift + p * difference;
    const Value near = part.excess * student_factor + old_drift * u +
                       (old_drift * u + p * difference) * curvature(u);
    return {teacher_anchor,
            student_anchor,
            p,
            q,
            drift,
            Math::abs(u) < kNear ? near : (q - p) * nat_ - drift};
  }

  float nat_;  // the difference of shrunk logits that makes a factor of e
  float to_nats_, to_bits_;
};

}  // namespace compresslib::kl
