// The forward kernel: gather rows and pool them by bag.
#pragma once

#include <algorithm>
#include <vector>

#include "table.h"

namespace oarlock {

struct Quantization {
  float lower, upper, step;  // step is 0 without quantization
};

// Each task pools a run of bags of one segment, so no two tasks write the same vector.
class LookupJob {
 public:
  LookupJob(const Table& table, const Batch& batch, Quantization quantization)
      : table_(table), batch_(batch), quantization_(quantization) {
    for (const Segment& segment : batch.segments) {
      // Cut by entries and not by bags, so that long bags spread over the threads too.
      const int64_t end = segment.first_bag + segment.bags;
      for (int64_t first = segment.first_bag, last; first < end; first = last) {
        last = std::min(end, first + kTaskSize);
        if (batch.offsets) {
          const int32_t* offsets = batch.offsets;
          last = std::lower_bound(offsets + first + 1, offsets + last, offsets[first] + kTaskSize) -
                 offsets;
        }
        tasks_.push_back({&segment, first, last});
      }
    }
  }

  int64_t TaskCount() const { return static_cast<int64_t>(tasks_.size()); }

  template <int kLanes>
  void Run(int64_t index) const {
    const Task task = tasks_[index];
    const int64_t dim = table_.dim;
    if (table_.format == Format::kFloat32 && !table_.stamps && quantization_.step == 0) {
      const auto pool = [&](auto width) { PoolStored<kLanes>(task, width); };
      if (!WithUsualDim(dim, pool)) pool(dim);
      return;
    }
    std::vector<float> scratch(dim);
    for (int64_t bag = task.first_bag; bag < task.last_bag; ++bag) {
      float* out = task.segment->vectors + (bag - task.segment->first_bag) * dim;
      PoolConverted(*task.segment, bag, scratch.data(), out);
    }
  }

 private:
  static constexpr int64_t kTaskSize = 2048;
  static constexpr int64_t kLookAhead = 32;

  struct Task {
    const Segment* segment;
    int64_t first_bag, last_bag;
  };

  // The terms that SumRows adds, for rows that need no conversion. It holds copies of what it
  // reads, so that the compiler can keep them in registers across stores.
  struct StoredRows {
    const int32_t* rows;
    const float *weights, *table;
    int64_t dim, size;
    Segment segment;
    float scale;

    const float* Row(int64_t i) const {
      return segment.Holds(rows[i]) ? table + rows[i] * dim : nullptr;
    }
    const float* Ahead(int64_t i) const {
      return i + kLookAhead < size ? Row(i + kLookAhead) : nullptr;
    }
    float Weight(int64_t i) const { return weights ? weights[i] * scale : scale; }
  };

  // Pools a task's bags from rows that need no conversion.
  template <int kLanes, class Dim>
  void PoolStored(const Task task, const Dim dim) const {
    const int32_t* offsets = batch_.offsets;
    const float* scales = batch_.scales;
    StoredRows terms{batch_.rows, batch_.weights, table_.FloatRow(0), dim, batch_.size,
                     *task.segment, 1.0f};
    float* out = task.segment->vectors + (task.first_bag - task.segment->first_bag) * dim;
    int64_t begin = batch_.Start(task.first_bag);
    for (int64_t bag = task.first_bag; bag < task.last_bag; ++bag, out += dim) {
      const int64_t end = offsets ? offsets[bag + 1] : bag + 1;
      if (scales) terms.scale = scales[bag];
      SumRows<kLanes>(terms, begin, end, dim, out);
      begin = end;
    }
  }

  // Pools a bag whose rows must first be widened, decayed or quantized.
  void PoolConverted(const Segment& segment, int64_t bag, float* scratch, float* out) const {
    const int64_t dim = table_.dim;
    std::fill_n(out, dim, 0.0f);
    for (int64_t i = batch_.Start(bag); i < batch_.Start(bag + 1); ++i) {
      if (i + kLookAhead < batch_.size && segment.Holds(batch_.rows[i + kLookAhead])) {
        table_.PrefetchRow(batch_.rows[i + kLookAhead]);
      }
      if (!segment.Holds(batch_.rows[i])) continue;
      const float* row = Read(batch_.rows[i], scratch);
      const float weight = batch_.Weight(i, batch_.Scale(bag));
      OARLOCK_SIMD
      for (int64_t j = 0; j < dim; ++j) out[j] += weight * row[j];
    }
  }

  // Returns a row as a lookup sees it, using `scratch` if that differs from what is stored.
  const float* Read(int64_t row, float* scratch) const {
    const float* values = table_.Widen(row, scratch);
    if (table_.stamps) {
      table_.CatchUp(row, values, scratch);
      values = scratch;
    }
    const Quantization q = quantization_;
    if (q.step == 0) return values;
    const int64_t dim = table_.dim;
    OARLOCK_SIMD
    for (int64_t j = 0; j < dim; ++j) {
      const float level = (Clip(values[j], q.lower, q.upper) - q.lower) / q.step + 0.5f;
      scratch[j] = std::floor(level) * q.step + q.lower;
    }
    return scratch;
  }

  const Table& table_;
  const Batch& batch_;
  Quantization quantization_;
  std::vector<Task> tasks_;
};

}  // namespace oarlock
