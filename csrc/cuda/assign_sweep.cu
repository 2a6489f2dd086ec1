// Error feedback over a panel: a warp for each row, with the row's targets in shared memory.
#include "cuda/assign_tables.cuh"

namespace compresslib::assign {
namespace {

__global__ __launch_bounds__(kThreads) void sweep_kernel(Panel panel, Codebook codebook,
                                                         Tables tables, int64_t* indices,
                                                         float* errors) {
  const int64_t row = global_thread() / kWarp;
  if (row >= panel.rows) return;
  const int lane = threadIdx.x % kWarp, width = tables.width, columns = panel.blocks * width;
  float* targets = shared_memory<float>() + threadIdx.x / kWarp * columns;
  for (int column = lane; column < columns; column += kWarp) {
    targets[column] = panel.targets[row * columns + column] - tables.centre[column % width];
  }
  for (int block = 0; block < panel.blocks; ++block) {
    const int start = block * width;
    const auto* table = reinterpret_cast<const TableRow*>(tables.values + block * tables.size());
    __syncwarp();
    const int index =
        warp_nearest(table, tables, width, [&](int axis) { return targets[start + axis]; });
    if (lane == 0) indices[row * panel.blocks + block] = index;

    // The block's targets are spent, so its errors take their place.
    __syncwarp();
    for (int axis = lane; axis < width; axis += kWarp) {
      const int64_t at = row * columns + start + axis;
      targets[start + axis] = errors[at] =
          panel.weights[at] - codebook.centroids[int64_t{index} * width + axis];
    }
    __syncwarp();
    for (int column = start + width + lane; column < columns; column += kWarp) {
      float target = targets[column];
      for (int source = start; source < start + width; ++source) {
        target = fmaf(targets[source], panel.feedback[source * columns + column], target);
      }
      targets[column] = target;
    }
  }
}

}  // namespace

void sweep(Context& context, Panel panel, Codebook codebook, int64_t* indices, float* errors) {
  const Tables tables =
      make_tables(context, codebook, codebook, panel.metrics, panel.blocks, codebook.width);
  Geometry geometry = one_thread_each(panel.rows * kWarp);
  geometry.shared_bytes = kThreads / kWarp * panel.blocks * codebook.width * sizeof(float);
  launch(context, sweep_kernel, geometry, panel, codebook, tables, indices, errors);
}

}  // namespace compresslib::assign
