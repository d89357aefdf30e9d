// The l2 decay that rows have missed since they were last updated.
#pragma once

#include <algorithm>
#include <cstdint>

#include "numerics.h"
#include "simd.h"
#include "table.h"

namespace oarlock {

// Works out the decay of a block of rows in one loop. A single row would wait for its chain of a
// root, a division and an exponential, and a narrow one would leave most of a vector unused.
//
// Call Gather for each row of the block, then Compute, and then Apply for each row.
class DecayBlock {
 public:
  static constexpr int64_t kMaxRows = 16;

  // Slot 0, if the table has one, is Adagrad's accumulator, for each column or for the whole row.
  explicit DecayBlock(const Table& table)
      : table_(table),
        width_(table.slot_count ? table.slots[0].width : 1),
        elapsed_(table.stamps ? kMaxRows * width_ : 0),
        losses_(table.stamps ? kMaxRows * width_ : 0) {}

  // Reads what the block's k-th row needs.
  template <class Dim>
  void Gather(int64_t k, int64_t row, Dim dim) const {
    const float* stamp = table_.stamps + 2 * row;
    const float elapsed = (table_.clock[0] - stamp[0]) + (table_.clock[1] - stamp[1]);
    const float* accumulator = table_.slots[0].Row(row);
    if (width_ == 1) {
      elapsed_.data[k] = elapsed;
      losses_.data[k] = table_.slot_count ? *accumulator : 1.0f;
      return;
    }
    float *all_elapsed = elapsed_.data + k * dim, *losses = losses_.data + k * dim;
    const int64_t n = dim;
    OARLOCK_SIMD
    for (int64_t j = 0; j < n; ++j) {
      all_elapsed[j] = elapsed;
      losses[j] = accumulator[j];
    }
  }

  // Replaces the accumulators of the first `count` rows with the shares that their weights lose.
  void Compute(int64_t count) const {
    const float* elapsed = elapsed_.data;
    float* losses = losses_.data;
    // Whole vectors are quicker than a scalar tail, and nothing reads the surplus.
    const int64_t n = (count * width_ + kMaxRows - 1) / kMaxRows * kMaxRows;
    OARLOCK_SIMD
    for (int64_t i = 0; i < n; ++i) losses[i] = DecayLoss(elapsed[i], losses[i]);
  }

  // Writes the k-th row's weights `w` to `out`, decayed. The two may be the same.
  template <class Dim>
  void Apply(int64_t k, const float* w, float* out, Dim dim) const {
    const int64_t n = dim;
    if (width_ == 1) {
      const float loss = losses_.data[k];
      OARLOCK_SIMD
      for (int64_t j = 0; j < n; ++j) out[j] = w[j] + w[j] * loss;
      return;
    }
    const float* losses = losses_.data + k * dim;
    OARLOCK_SIMD
    for (int64_t j = 0; j < n; ++j) out[j] = w[j] + w[j] * losses[j];
  }

  // Decays the k-th row's weights before a step. The step's own decay then stays pending, like
  // that of any idle step after it.
  template <class Dim>
  void CatchUp(int64_t k, int64_t row, float* w, Dim dim) const {
    Apply(k, w, w, dim);
    std::copy_n(table_.clock, 2, table_.stamps + 2 * row);
  }

 private:
  const Table table_;
  const int64_t width_;
  const AlignedFloats elapsed_, losses_;
};

}  // namespace oarlock
