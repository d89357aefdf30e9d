// The backward kernel: sum each row's gradients, then run the rule once on that row, in place.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "decay.h"
#include "merge.h"
#include "rules.h"
#include "table.h"

namespace oarlock {

// Applies one step to a few rows: pending l2 decay, the clips, the rule and the rounding.
struct RowUpdate {
  static constexpr int64_t kMaxRows = DecayBlock::kMaxRows;

  Table table;
  Rule rule;
  Hyper hyper;
  uint32_t seed;

  // `g` has a gradient for each of `rows`, and is overwritten. `scratch` has room for a row.
  void operator()(const int64_t* rows, int64_t count, float* g, float* scratch,
                  const DecayBlock& decay) const {
    const int64_t dim = table.dim;
    if (table.stamps) {
      for (int64_t k = 0; k < count; ++k) decay.Gather(k, rows[k], dim);
      decay.Compute(count);
    }
    ClipAll(g, count * dim, hyper.gradient_lower, hyper.gradient_upper);
    float sums[kMaxRows] = {}, rates[kMaxRows] = {};
    if (rule == Rule::kRowwiseAdagrad) {
      // The rates of all rows are computed together. One at a time, each row would wait for its
      // chain of a sum, a root and a division.
      for (int64_t k = 0; k < count; ++k) {
        sums[k] = *table.slots[0].Row(rows[k]) + MeanSquare(g + k * dim, dim);
      }
      OARLOCK_SIMD
      for (int64_t k = 0; k < kMaxRows; ++k) rates[k] = hyper.learning_rate / std::sqrt(sums[k]);
    }
    for (int64_t k = 0; k < count; ++k) {
      const int64_t row = rows[k];
      float* w = table.Widen(row, scratch);
      if (table.stamps) decay.CatchUp(k, row, w, dim);
      RowStep step{dim, w, g + k * dim, {}, hyper.weight_decay, sums[k], rates[k]};
      for (int s = 0; s < Table::kMaxSlots; ++s) step.slots[s] = table.slots[s].Row(row);
      Apply(rule, step, hyper);
      ClipAll(w, dim, hyper.weight_lower, hyper.weight_upper);
      table.Narrow(row, w, seed);
    }
  }

  // Whether the step is one of the three commonest rules on float32 rows, without clips.
  bool IsPlain() const {
    const bool is_common =
        rule == Rule::kSGD || rule == Rule::kAdagrad || rule == Rule::kRowwiseAdagrad;
    return is_common && table.format == Format::kFloat32 &&
           !Clips(hyper.gradient_lower, hyper.gradient_upper) &&
           !Clips(hyper.weight_lower, hyper.weight_upper);
  }

  static bool Clips(float lower, float upper) { return lower != -INFINITY || upper != INFINITY; }

  static void ClipAll(float* values, int64_t count, float lower, float upper) {
    if (!Clips(lower, upper)) return;
    OARLOCK_SIMD
    for (int64_t j = 0; j < count; ++j) values[j] = Clip(values[j], lower, upper);
  }
};

// Updates the rows of a batch. Each row belongs to exactly one task, so tasks need no locks.
class UpdateJob {
 public:
  // `touched`, unless null, gets a 1 for every row written.
  UpdateJob(const RowUpdate& update, const Batch& batch, int64_t threads, uint8_t* touched)
      : update_(update), batch_(batch), touched_(touched) {
    int64_t total = 0;
    for (const Segment& segment : batch.segments) {
      by_table_[{segment.first_row, segment.rows}].push_back(&segment);
      total += batch.Size(segment);
    }
    // A table is shared out only when it would keep other threads waiting, because each of its
    // tasks has to scan all of its ids.
    const int64_t target = std::max(kSmallestTask, total / (2 * threads));
    for (const auto& [range, segments] : by_table_) {
      int64_t entries = 0;
      for (const Segment* segment : segments) entries += batch.Size(*segment);
      const auto parts = static_cast<uint32_t>(std::min(threads, (entries + target - 1) / target));
      for (uint32_t part = 0; part < parts; ++part) {
        tasks_.push_back({&segments, entries, part, parts});
      }
    }
    std::stable_sort(tasks_.begin(), tasks_.end(), [](const Share& a, const Share& b) {
      return a.entries / a.parts > b.entries / b.parts;
    });
  }

  int64_t TaskCount() const { return static_cast<int64_t>(tasks_.size()); }

  bool TablesOverlap() const {
    int64_t end = 0;
    for (const auto& [range, segments] : by_table_) {
      if (range.first < end) return true;
      end = range.first + range.second;
    }
    return false;
  }

  template <int kLanes>
  void Run(int64_t index) const {
    const RowUpdate update = update_;
    const int64_t dim = update.table.dim;
    Groups& groups = ThreadGroups();
    groups.Build(batch_, tasks_[index], dim);
    const DecayBlock decay(update.table);
    const auto run_plain = [&](auto width) {
      if (update.table.stamps) return RunPlain<kLanes, width, true>(groups, decay);
      RunPlain<kLanes, width, false>(groups, decay);
    };
    if (!touched_ && update.IsPlain() && WithUsualDim(dim, run_plain)) return;
    const Groups::Terms terms = groups.Sorted();
    const Groups::Runs runs = groups.AllRuns();
    const int64_t block = std::clamp<int64_t>(kBlockFloats / (dim + 1), 1, RowUpdate::kMaxRows);
    AlignedFloats sums((block + 1) * dim);
    int64_t rows[RowUpdate::kMaxRows];
    for (int64_t first = 0, size = runs.size; first < size; first += block) {
      const int64_t count = std::min(block, size - first);
      for (int64_t k = 0, g = first; k < count; ++k, ++g) {
        if (g + kLookAhead < size) update.table.PrefetchRow(runs.Row(g + kLookAhead), dim);
        SumRows<kLanes>(terms, runs.Begin(g), runs.End(g), dim, sums.data + k * dim);
        rows[k] = runs.Row(g);
        if (touched_) touched_[rows[k]] = 1;
      }
      update(rows, count, sums.data, sums.data + block * dim, decay);
    }
  }

 private:
  static constexpr int64_t kSmallestTask = 1024;
  static constexpr int64_t kLookAhead = 12, kPlainLookAhead = 8;
  static constexpr int64_t kBlockFloats = 2048;  // well within the first-level cache

  // Does what Run does for a plain update. A gradient stays in registers until it is used.
  template <int kLanes, int64_t kDim, bool kHasL2>
  void RunPlain(const Groups& groups, const DecayBlock& decay) const {
    const Rule rule = update_.rule;
    const Hyper hyper = update_.hyper;
    float* const weights = update_.table.FloatRow(0);
    float* const accumulators = update_.table.slots[0].data;
    const Groups::Terms terms = groups.Sorted();
    const Groups::Runs runs = groups.AllRuns();
    for (int64_t g = 0; g < runs.size; ++g) {
      // With l2, a row is first read up to a block earlier.
      constexpr int64_t kDistance = kPlainLookAhead + (kHasL2 ? DecayBlock::kMaxRows : 0);
      const int64_t ahead = runs.Row(std::min(g + kDistance, runs.size - 1));
      Prefetch(weights + ahead * kDim, 4 * kDim);
      float sum[kDim];
      SumRows<kLanes>(terms, runs.Begin(g), runs.End(g), kDim, sum);
      const int64_t row = runs.Row(g);
      if constexpr (kHasL2) {
        __builtin_prefetch(update_.table.stamps + 2 * ahead);
        const int64_t k = g % DecayBlock::kMaxRows;
        if (k == 0) {
          const int64_t count = std::min(DecayBlock::kMaxRows, runs.size - g);
          for (int64_t i = 0; i < count; ++i) decay.Gather(i, runs.Row(g + i), Constant<kDim>{});
          decay.Compute(count);
        }
        decay.CatchUp(k, row, weights + row * kDim, Constant<kDim>{});
      }
      RowStep step{kDim, weights + row * kDim, sum, {}, hyper.weight_decay, 0, 0};
      if (rule == Rule::kAdagrad) {
        Prefetch(accumulators + ahead * kDim, 4 * kDim);
        step.slots[0] = accumulators + row * kDim;
        ApplyAdagrad(step, hyper);
        continue;
      }
      float rate = hyper.learning_rate;
      if (rule == Rule::kRowwiseAdagrad) {
        __builtin_prefetch(accumulators + ahead);
        rate /= std::sqrt(accumulators[row] += MeanSquare(sum, kDim));
      }
      ApplyScaled(step, rate);
    }
  }

  // The buffers are kept between steps, because fresh ones would cost page faults every time.
  __attribute__((noinline)) static Groups& ThreadGroups() {
    thread_local Groups groups;
    return groups;
  }

  const RowUpdate& update_;
  const Batch& batch_;
  uint8_t* touched_;
  std::map<std::pair<int64_t, int64_t>, std::vector<const Segment*>> by_table_;
  std::vector<Share> tasks_;
};

// Gives a zero gradient to every row that the batch did not touch, for non-lazy rules.
struct IdleRowsJob {
  static constexpr int64_t kTaskRows = 4096;

  const RowUpdate& update;
  const uint8_t* touched;

  int64_t TaskCount() const { return (update.table.rows + kTaskRows - 1) / kTaskRows; }

  template <int kLanes>
  void Run(int64_t index) const {
    const int64_t dim = update.table.dim;
    const int64_t end = std::min(update.table.rows, (index + 1) * kTaskRows);
    std::vector<float> scratch(2 * dim);
    const DecayBlock decay(update.table);
    for (int64_t row = index * kTaskRows; row < end; ++row) {
      if (!touched[row]) update(&row, 1, scratch.data(), scratch.data() + dim, decay);
    }
  }
};

}  // namespace oarlock
