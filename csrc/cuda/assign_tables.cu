#include "api/assign_table.h"
#include "cuda/assign_tables.cuh"

namespace compresslib::assign {
namespace {

__global__ void centre_kernel(Codebook codebook, float* centre) {
  if (global_thread() < codebook.width)
    centre[global_thread()] = centre_of(codebook, global_thread());
}

__global__ void table_kernel(Codebook codebook, const float* metrics, int64_t count,
                             Tables tables) {
  const int64_t columns = tables.groups * kGroup, table = global_thread() / columns;
  if (table >= count) return;
  fill_column<kGroup>(codebook, tables.centre,
                      metrics ? metrics + table * codebook.width * codebook.width : nullptr,
                      global_thread() % columns, tables.width,
                      tables.values + table * tables.size());
}

}  // namespace

Tables make_tables(Context& context, Codebook codebook, Codebook around, const float* metrics,
                   int64_t count, int padded_width) {
  Tables tables{nullptr, nullptr,
                static_cast<int>(round_up(ceil_div(codebook.count, kGroup), kChunkGroups)),
                padded_width};
  tables.values = context.scratch<float>(count * tables.size() + codebook.width);
  tables.centre = tables.values + count * tables.size();
  launch(context, centre_kernel, one_thread_each(codebook.width), around, tables.centre);
  launch(context, table_kernel, one_thread_each(count * tables.groups * kGroup), codebook, metrics,
         count, tables);
  return tables;
}

}  // namespace compresslib::assign
