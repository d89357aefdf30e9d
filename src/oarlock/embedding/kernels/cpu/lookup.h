// The forward kernel: gather rows and pool them by bag.
#pragma once

#include <algorithm>
#include <vector>

#include "decay.h"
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
    const auto pool = [&](auto width) { PoolConverted(task, width); };
    if (!WithUsualDim(dim, pool)) pool(dim);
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

  // Pools a task's bags from rows that must first be widened, decayed or quantized.
  template <class Dim>
  void PoolConverted(const Task task, const Dim dim) const {
    const Segment segment = *task.segment;
    const DecayBlock decay(table_);
    const AlignedFloats scratch(dim);
    const int64_t n = dim, last_entry = batch_.Start(task.last_bag);
    // The entries from `first` up to `last` are those that `decay` has.
    int64_t first = 0, last = batch_.Start(task.first_bag);
    float* out = segment.vectors + (task.first_bag - segment.first_bag) * dim;
    for (int64_t bag = task.first_bag; bag < task.last_bag; ++bag, out += dim) {
      std::fill_n(out, n, 0.0f);
      for (int64_t i = batch_.Start(bag), end = batch_.Start(bag + 1); i < end; ++i) {
        if (i == last) {
          first = i;
          last = std::min(last_entry, first + DecayBlock::kMaxRows);
          BeginBlock(segment, first, last, decay, dim);
        }
        if (!segment.Holds(batch_.rows[i])) continue;
        const float* row = table_.Widen(batch_.rows[i], scratch.data);
        if (table_.stamps) {
          decay.Apply(i - first, row, scratch.data, dim);
          row = scratch.data;
        }
        if (quantization_.step != 0) row = Quantized(row, scratch.data);
        const float weight = batch_.Weight(i, batch_.Scale(bag));
        OARLOCK_SIMD
        for (int64_t j = 0; j < n; ++j) out[j] += weight * row[j];
      }
    }
  }

  // Prefetches the rows of later entries, and works out the decay of these.
  template <class Dim>
  void BeginBlock(const Segment& segment, int64_t first, int64_t last, const DecayBlock& decay,
                  const Dim dim) const {
    const int32_t* rows = batch_.rows;
    for (int64_t i = first; i < last; ++i) {
      if (i + kLookAhead < batch_.size && segment.Holds(rows[i + kLookAhead])) {
        table_.PrefetchRow(rows[i + kLookAhead], dim);
      }
      if (table_.stamps && segment.Holds(rows[i])) decay.Gather(i - first, rows[i], dim);
    }
    if (table_.stamps) decay.Compute(last - first);
  }

  const float* Quantized(const float* row, float* out) const {
    const Quantization q = quantization_;
    const int64_t dim = table_.dim;
    OARLOCK_SIMD
    for (int64_t j = 0; j < dim; ++j) out[j] = Quantize(row[j], q.lower, q.upper, q.step);
    return out;
  }

  const Table& table_;
  const Batch& batch_;
  Quantization quantization_;
  std::vector<Task> tasks_;
};

}  // namespace oarlock
