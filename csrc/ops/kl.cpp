#include "api/kl.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "ops/backend.h"

#if defined(__linux__) && !defined(COMPRESSLIB_CUDA)
#include "ops/kl_pages.h"
#define COMPRESSLIB_REUSE_PAGES
#endif

namespace compresslib::kl {
namespace {

using Sizes = std::vector<int64_t>;

Reduction reduction_named(const std::string& name) {
  if (name == "mean") return Reduction::mean;
  if (name == "sum") return Reduction::sum;
  STD_TORCH_CHECK(name == "none", "unknown reduction ", name);
  return Reduction::none;
}

// One stride that walks all of axes [begin, end), if there is one.
std::optional<int64_t> joint_stride(const Tensor& tensor, int64_t begin, int64_t end) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t stride = 0, count = 1;
  for (int64_t axis = end - 1; axis >= begin; --axis) {
    if (sizes[axis] == 1) continue;
    if (count == 1) stride = strides[axis];
    if (strides[axis] != stride * count) return std::nullopt;
    count *= sizes[axis];
  }
  return stride;
}

Tensor empty_gradient(const Call& call, const Tensor& input) {
#ifdef COMPRESSLIB_REUSE_PAGES
  const int64_t bytes = input.numel() * input.element_size();
  if (bytes >= Pages::kFewestBytes) return Pages::empty_like(input, bytes);
#endif
  return call.empty(input.sizes(), input.scalar_type());
}

// The arguments that both ops share, checked and seen as (outer, inner) rows of classes.
class Inputs {
 public:
  Inputs(const Call& call, const Tensor& student, const Tensor& teacher,
         const std::optional<Tensor>& mask, double temperature, int64_t dim,
         const std::string& reduction)
      : dim_(dim), student_(student), teacher_(teacher) {
    const auto sizes = student.sizes();
    shape_.assign(sizes.begin(), sizes.end());
    STD_TORCH_CHECK(0 <= dim && dim < student.dim(), "dim is out of range");
    STD_TORCH_CHECK(0 < shape_[dim] && shape_[dim] <= kMostClasses,
                    "there must be 1 to 2^30 classes, not ", shape_[dim]);
    STD_TORCH_CHECK(std::ranges::equal(teacher.sizes(), shape_), "the logits differ in shape");
    STD_TORCH_CHECK(teacher.get_device_index() == student.get_device_index(),
                    "the logits are on different devices");
    problem.classes = shape_[dim];
    problem.class_stride = product(dim + 1, shape_.size());
    problem.temperature = temperature;
    problem.reduction = reduction_named(reduction);

    // With the classes last, a slice such as logits[:, :-1] is two runs of evenly spaced rows.
    const int64_t split = problem.class_stride == 1 ? std::min<int64_t>(dim, 1) : dim;
    problem.outer = product(0, split);
    problem.inner = product(split, dim) * problem.class_stride;
    problem.student = view(student_, "student", split);
    problem.teacher = view(teacher_, "teacher", split);
    Sizes positions = shape_;
    positions.erase(positions.begin() + dim);
    problem.mask = call.data<bool>(mask, "mask", ScalarType::Bool, positions);
    if (!problem.reduced()) loss_shape = positions;
  }

  int64_t statistics_size() const { return kStatistics * problem.rows() + 1; }

  // A contiguous tensor for the gradient of an input, or an empty one.
  std::pair<Tensor, Logits> gradient(const Call& call, const Tensor& input, bool wanted) const {
    if (!wanted) return {call.empty({0}, input.scalar_type()), Logits{}};
    const Tensor tensor = empty_gradient(call, input);
    return {tensor,
            {tensor.data_ptr(), floating_dtype(input, "logits"), problem.inner * problem.classes,
             problem.class_stride == 1 ? problem.classes : 1}};
  }

  Problem problem{};
  Sizes loss_shape;

 private:
  int64_t product(int64_t begin, int64_t end) const {
    int64_t count = 1;
    for (int64_t axis = begin; axis < end; ++axis) count *= shape_[axis];
    return count;
  }

  // Replaces the tensor by a contiguous copy if the kernels cannot walk its strides.
  Logits view(Tensor& tensor, const char* name, int64_t split) const {
    const Dtype dtype = floating_dtype(tensor, name);
    if (problem.rows() == 0) return {nullptr, dtype, 0, 0};
    const auto outer = joint_stride(tensor, 0, split);
    const auto inner = problem.class_stride == 1 ? joint_stride(tensor, split, dim_) : 1;
    const bool dense = joint_stride(tensor, dim_, shape_.size()) ==
                       (problem.classes * problem.class_stride > 1 ? 1 : 0);
    if (outer && inner && dense) return {tensor.data_ptr(), dtype, *outer, *inner};
    tensor = torch::stable::contiguous(tensor);
    return view(tensor, name, split);
  }

  int64_t dim_;
  Sizes shape_;
  Tensor student_, teacher_;
};

std::tuple<Tensor, Tensor> distill_kl(Tensor student, Tensor teacher, std::optional<Tensor> mask,
                                      double temperature, int64_t dim, std::string reduction) {
  Call call(student);
  Inputs inputs(call, student, teacher, mask, temperature, dim, reduction);
  const Tensor loss = call.empty(inputs.loss_shape, ScalarType::Float);
  const Tensor statistics = call.empty({inputs.statistics_size()}, ScalarType::Float);
  inputs.problem.statistics = statistics.mutable_data_ptr<float>();
  forward(call, inputs.problem, loss.mutable_data_ptr<float>());
  return {loss, statistics};
}

std::tuple<Tensor, Tensor> distill_kl_backward(Tensor upstream, Tensor statistics, Tensor student,
                                               Tensor teacher, std::optional<Tensor> mask,
                                               double temperature, int64_t dim,
                                               std::string reduction, bool for_student,
                                               bool for_teacher) {
  Call call(student);
  Inputs inputs(call, student, teacher, mask, temperature, dim, reduction);
  inputs.problem.statistics =
      call.data<float>(statistics, "statistics", ScalarType::Float, {inputs.statistics_size()});
  const auto [student_gradient, student_view] = inputs.gradient(call, student, for_student);
  const auto [teacher_gradient, teacher_view] = inputs.gradient(call, teacher, for_teacher);
  const float* weights =
      call.data<float>(upstream, "upstream", ScalarType::Float, inputs.loss_shape);
  backward(call, inputs.problem, {weights, student_view, teacher_view});
  return {student_gradient, teacher_gradient};
}

}  // namespace

COMPRESSLIB_KERNELS(library) {
  library.impl("distill_kl", TORCH_BOX(&distill_kl));
  library.impl("distill_kl_backward", TORCH_BOX(&distill_kl_backward));
}

}  // namespace compresslib::kl
