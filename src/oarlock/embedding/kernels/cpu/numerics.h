// The CPU's arithmetic: the scalar functions that it shares with CUDA, and its own sum over a row.
#pragma once

#include <cstdint>
#include <cstring>

#include "../common/numerics.h"
#include "simd.h"

namespace oarlock {

// Adds in eight fixed lanes, so that every instruction set gives the same bits.
inline float MeanSquare(const float* g, int64_t dim) {
  Vector<8>::Type lanes = {};
  int64_t j = 0;
  for (; j + 8 <= dim; j += 8) {
    Vector<8>::Type value;
    std::memcpy(&value, g + j, sizeof value);
    lanes += value * value;
  }
  float sum = ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
              ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
  for (; j < dim; ++j) sum += g[j] * g[j];
  return sum / static_cast<float>(dim);
}

}  // namespace oarlock
