// How the CPU holds a row for the rules in ../common/rules.h: whole, and where it is stored.
#pragma once

#include <cstdint>

#include "../common/rules.h"
#include "numerics.h"
#include "simd.h"

namespace oarlock {

// The weights, the summed gradient and the slots of the row that is being updated.
struct RowStep {
  int64_t dim;
  float* w;
  const float* g;
  float* slots[3];
  float weight_decay;
  float row_sum, row_rate;  // row-wise Adagrad's new accumulator, and the rate over its root

  bool HasSlot(int slot) const { return slots[slot] != nullptr; }

  // Adds change(j) to each w[j], and subtracts the decoupled weight decay.
  template <class Change>
  void Add(Change change) const {
    OARLOCK_SIMD
    for (int64_t j = 0; j < dim; ++j) w[j] += change(j) - weight_decay * w[j];
  }
};

}  // namespace oarlock
