#include "api/assign.h"

#include "ops/backend.h"

namespace compresslib::assign {
namespace {

constexpr ScalarType kFloat = ScalarType::Float, kLong = ScalarType::Long;
// What the sweep can keep in the shared memory of the smallest card.
constexpr int64_t kMostPanelColumns = 4096;

Codebook codebook_of(const Call& call, const Tensor& centroids) {
  const int64_t count = centroids.size(0), width = centroids.size(1);
  STD_TORCH_CHECK(count > 0 && count <= 1 << 30 && width > 0 && width <= 1 << 24, "cannot search ",
                  count, " centroids of width ", width);
  return {call.data<float>(centroids, "centroids", kFloat, {count, width}), count, width};
}

Tensor nearest_op(Tensor points, Tensor centroids, std::optional<Tensor> metric) {
  Call call(points);
  const Codebook codebook = codebook_of(call, centroids);
  const int64_t count = points.size(0), width = codebook.width;
  Tensor indices = call.empty({count}, kLong);
  if (count == 0) return indices;
  nearest(call, call.data<float>(points, "points", kFloat, {count, width}), count, codebook,
          call.data<float>(metric, "metric", kFloat, {width, width}),
          indices.mutable_data_ptr<int64_t>());
  return indices;
}

std::tuple<Tensor, Tensor> sweep_op(Tensor weights, Tensor targets, Tensor feedback, Tensor metrics,
                                    Tensor centroids) {
  Call call(weights);
  const Codebook codebook = codebook_of(call, centroids);
  const int64_t rows = weights.size(0), blocks = metrics.size(0), width = codebook.width;
  const int64_t columns = blocks * width;
  STD_TORCH_CHECK(columns > 0 && columns <= kMostPanelColumns, "a panel has 1 to ",
                  kMostPanelColumns, " columns, not ", columns);
  const Panel panel{call.data<float>(weights, "weights", kFloat, {rows, columns}),
                    call.data<float>(targets, "targets", kFloat, {rows, columns}),
                    call.data<float>(feedback, "feedback", kFloat, {columns, columns}),
                    call.data<float>(metrics, "metrics", kFloat, {blocks, width, width}),
                    rows,
                    blocks};
  Tensor indices = call.empty({rows, blocks}, kLong), errors = call.empty({rows, columns}, kFloat);
  sweep(call, panel, codebook, indices.mutable_data_ptr<int64_t>(),
        errors.mutable_data_ptr<float>());
  return {indices, errors};
}

Tensor cluster_sums_op(Tensor points, Tensor indices, int64_t clusters,
                       std::optional<Tensor> weights) {
  Call call(points);
  const int64_t count = points.size(0), width = points.size(1);
  STD_TORCH_CHECK(clusters > 0, "clusters must be positive, not ", clusters);
  const Members members{call.data<float>(points, "points", kFloat, {count, width}),
                        call.data<int64_t>(indices, "indices", kLong, {count}),
                        call.data<float>(weights, "weights", kFloat, {count}), count, width};
  Tensor totals = call.empty({clusters, width + 1}, kFloat);
  cluster_sums(call, members, clusters, totals.mutable_data_ptr<float>());
  return totals;
}

}  // namespace

COMPRESSLIB_KERNELS(library) {
  library.impl("assign", TORCH_BOX(&nearest_op));
  library.impl("assign_sweep", TORCH_BOX(&sweep_op));
  library.impl("cluster_sums", TORCH_BOX(&cluster_sums_op));
}

}  // namespace compresslib::assign
