// One row's optimizer step: the sum of its gradients, pending l2 decay, the clips and the rule.
#pragma once

#include "../common/rules.h"
#include "rows.cuh"
#include "threads.cuh"

namespace oarlock::cuda {

constexpr int32_t kNoRow = -1;

// One summand of a row's gradient. A null `gradient` stands for zeros.
struct alignas(16) Term {
  const float* gradient;
  float factor;
  int32_t row;
};

// Returns kWidth columns of the sum of some terms, which it adds in their order.
template <int kWidth>
__device__ __forceinline__ Values<kWidth> SumTerms(const Term* terms, int count, int32_t column) {
  Values<kWidth> sum = {};
  OARLOCK_NO_UNROLL
  for (int first = 0; first < count; first += kRowsInFlight) {
    Term batch[kRowsInFlight] = {};
    Values<kWidth> gradients[kRowsInFlight] = {};
    OARLOCK_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (first + k < count) batch[k] = terms[first + k];
    }
    OARLOCK_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (batch[k].gradient) gradients[k] = Load<kWidth>(batch[k].gradient + column);
    }
    OARLOCK_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      OARLOCK_UNROLL
      for (int j = 0; j < kWidth; ++j) sum.at[j] += batch[k].factor * gradients[k].at[j];
    }
  }
  return sum;
}

template <int kWidth>
__device__ __forceinline__ Values<kWidth> ClipAll(Values<kWidth> values, float lower, float upper) {
  OARLOCK_UNROLL
  for (int j = 0; j < kWidth; ++j) values.at[j] = Clip(values.at[j], lower, upper);
  return values;
}

// A lane's columns, as the rules in ../common/rules.h take them. The pointers are to local arrays,
// which become registers once everything is inlined.
template <int kWidth>
struct LaneColumns {
  float* w;
  const float* g;
  float* slots[Table::kMaxSlots];
  const Table* table;
  float weight_decay, row_sum, row_rate;

  __device__ __forceinline__ bool HasSlot(int slot) const { return table->slots[slot] != nullptr; }

  template <class Change>
  __device__ __forceinline__ void Add(Change change) const {
    OARLOCK_UNROLL
    for (int j = 0; j < kWidth; ++j) w[j] += change(j) - weight_decay * w[j];
  }
};

// Updates a row whose gradient is the sum of `count` terms. All lanes of a group call it together.
template <int kWidth>
__device__ __forceinline__ void StepRow(const Table& table, const Optimizer& optimizer,
                                        const Group& group, int32_t row, const Term* terms,
                                        int count) {
  const Hyper& h = *optimizer.hyper;
  const int32_t first_column = group.lane * kWidth, stride = group.lanes * kWidth;
  const auto gradient = [&](int32_t column) {
    const Values<kWidth> sum = SumTerms<kWidth>(terms, count, column);
    return ClipAll(sum, h.gradient_lower, h.gradient_upper);
  };
  const RowState before(table, row);

  float row_sum = 0, row_rate = 0;
  if (table.row_slot) {
    // The rate depends on the whole gradient, and a row may be too wide to keep that in registers.
    // So it is summed here and again below, by when it is in the cache.
    float squares = 0;
    OARLOCK_NO_UNROLL
    for (int32_t column = first_column; column < table.dim; column += stride) {
      const Values<kWidth> g = gradient(column);
      OARLOCK_UNROLL
      for (int j = 0; j < kWidth; ++j) squares += g.at[j] * g.at[j];
    }
    row_sum = before.accumulator + group.Sum(squares) / static_cast<float>(table.dim);
    row_rate = h.learning_rate / std::sqrt(row_sum);
  }

  OARLOCK_NO_UNROLL
  for (int32_t column = first_column; column < table.dim; column += stride) {
    // The row is asked for first, so that it arrives together with the gradients.
    const uint64_t position = Position(table, row, column);
    StoredWeights<kWidth> stored = {};
    stored.Fetch(table, position);
    Values<kWidth> slots[Table::kMaxSlots] = {};
    OARLOCK_UNROLL
    for (int s = 0; s < Table::kMaxSlots; ++s) {
      if (table.slots[s]) slots[s] = Load<kWidth>(table.slots[s] + position);
    }
    const Values<kWidth> g = gradient(column);

    Values<kWidth> w = stored.Widen(table.format);
    if (table.stamps) before.CatchUp(table, slots[0], w);
    const LaneColumns<kWidth> columns{
        w.at,    g.at,    {slots[0].at, slots[1].at, slots[2].at}, &table, h.weight_decay,
        row_sum, row_rate};
    Apply(optimizer.rule, columns, h);

    StoreWeights(table, row, column, ClipAll(w, h.weight_lower, h.weight_upper), optimizer.seed);
    OARLOCK_UNROLL
    for (int s = 0; s < Table::kMaxSlots; ++s) {
      if (table.slots[s]) Store(table.slots[s] + position, slots[s]);
    }
  }

  if (!table.row_slot && !table.stamps) return;
  // One lane writes what all of them have read as `before`.
  group.Sync();
  if (group.lane != 0) return;
  if (table.row_slot) table.row_slot[row] = row_sum;
  if (table.stamps) {
    // This step's own decay stays pending, like that of any idle step after it.
    table.stamps[2 * int64_t{row}] = table.clock[0];
    table.stamps[2 * int64_t{row} + 1] = table.clock[1];
  }
}

}  // namespace oarlock::cuda
