// The backward kernel: sum each row's gradients, then run the rule once on that row, in place.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "merge.h"
#include "rules.h"
#include "table.h"

namespace oarlock {

// Everything that one step does to one row.
struct RowUpdate {
  Table table;
  Rule rule;
  Hyper hyper;
  uint32_t seed;

  // `g` is overwritten; `scratch` has room for a row.
  void operator()(int64_t row, float* g, float* scratch) const {
    ClipRow(g, hyper.gradient_lower, hyper.gradient_upper);
    float* w = table.Widen(row, scratch);
    if (table.stamps) {
      // This step's own decay stays pending, like that of any idle step after it.
      table.CatchUp(row, w, w);
      std::copy_n(table.clock, 2, table.stamps + 2 * row);
    }
    RowStep step{table.dim, w, g, {}, hyper.weight_decay};
    for (int s = 0; s < Table::kMaxSlots; ++s) step.slots[s] = table.slots[s].Row(row);
    Apply(rule, step, hyper);
    ClipRow(w, hyper.weight_lower, hyper.weight_upper);
    table.Narrow(row, w, seed);
  }

  void ClipRow(float* values, float lower, float upper) const {
    if (lower == -INFINITY && upper == INFINITY) return;
    const int64_t dim = table.dim;
    OARLOCK_SIMD
    for (int64_t j = 0; j < dim; ++j) values[j] = Clip(values[j], lower, upper);
  }
};

// Each row belongs to exactly one task, so tasks need no locks.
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
    const Groups::Terms terms = groups.Sorted();
    std::vector<float> scratch(2 * dim);
    for (int64_t g = 0, size = groups.Size(); g < size; ++g) {
      if (g + kLookAhead < size) update.table.PrefetchRow(groups.Row(g + kLookAhead));
      SumRows<kLanes>(terms, groups.Begin(g), groups.End(g), dim, scratch.data());
      update(groups.Row(g), scratch.data(), scratch.data() + dim);
      if (touched_) touched_[groups.Row(g)] = 1;
    }
  }

 private:
  static constexpr int64_t kSmallestTask = 1024;
  static constexpr int64_t kLookAhead = 8;

  // Kept between steps: fresh buffers would cost page faults every time.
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
    for (int64_t row = index * kTaskRows; row < end; ++row) {
      if (!touched[row]) update(row, scratch.data(), scratch.data() + dim);
    }
  }
};

}  // namespace oarlock
