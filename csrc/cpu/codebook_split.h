// Shares a product out between threads, as a grid of samples by rows.
#pragma once

#include <cmath>

#include "cpu/codebook.h"

namespace compresslib::codebook {

class Split {
 public:
  struct Range {
    int64_t first, end;
    int64_t size() const { return end - first; }
  };

  Split() = default;

  // Takes the grid whose largest cell has the fewest cycles(samples, rows). Cells start at
  // multiples of the steps.
  template <class Cycles>
  Split(Range samples, int sample_step, int64_t rows, int row_step, const Cycles& cycles)
      : samples_{samples, sample_step}, rows_{{0, rows}, row_step} {
    cycles_ = cycles(samples.size(), rows);
    const int workers = worker_count(samples_.steps() * rows_.steps(), cycles_);
    Side across = samples_, down = rows_;
    for (; workers > 1 && across.parts <= std::min<int64_t>(workers, across.steps());
         ++across.parts) {
      down.parts = std::min<int64_t>(workers / across.parts, down.steps());
      const double cell = kForkCycles + cycles(across.longest(), down.longest());
      if (cell < cycles_) cycles_ = cell, samples_ = across, rows_ = down;
    }
  }

  double cycles() const { return cycles_; }
  int64_t most_samples() const { return samples_.longest(); }
  int64_t most_rows() const { return rows_.longest(); }

  // Calls body(samples, rows, buffer) for each cell, in parallel, with `floats` of its own.
  template <class Body>
  void run(Context& context, int64_t floats, const Body& body) const {
    const int workers = samples_.parts * rows_.parts;
    floats = round_up(floats, 16);
    float* buffers = context.scratch<float>(workers * floats);
    share_out(workers, workers, [&](int worker, int64_t, int64_t) {
      body(samples_.part(worker / rows_.parts), rows_.part(worker % rows_.parts),
           buffers + worker * floats);
    });
  }

 private:
  struct Side {
    Range whole = {};
    int step = 1, parts = 1;

    int64_t steps() const { return ceil_div(whole.size(), step); }
    int64_t longest() const { return std::min(whole.size(), ceil_div(steps(), parts) * step); }
    int64_t start(int index) const { return whole.first + steps() * index / parts * step; }
    Range part(int index) const { return {start(index), std::min(start(index + 1), whole.end)}; }
  };

  Side samples_, rows_;
  double cycles_ = INFINITY;
};

}  // namespace compresslib::codebook
