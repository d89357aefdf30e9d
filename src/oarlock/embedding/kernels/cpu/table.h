// Views of a stack of tables and of a batch of ids. ../base.py describes the arrays.
#pragma once

#include <cstdint>
#include <vector>

#include "numerics.h"
#include "simd.h"

namespace oarlock {

enum class Format : int32_t { kFloat32, kBFloat16, kFloat16 };

// One array of optimizer state.
struct SlotView {
  float* data = nullptr;
  int64_t width = 0;  // dim, or 1 for a slot that is kept per row

  float* Row(int64_t row) const { return data + row * width; }
};

// A whole stack: its weights, its slots and, with l2, the clock and the stamps. A stamp is the
// value of the clock up to which its row has decayed. Both have a high and a low part.
struct Table {
  static constexpr int kMaxSlots = 3;

  Format format;
  int64_t rows, dim;
  void* weights;
  SlotView slots[kMaxSlots];
  int slot_count = 0;
  float* stamps = nullptr;  // null without l2
  float clock[2] = {};

  float* FloatRow(int64_t row) const { return static_cast<float*>(weights) + row * dim; }
  uint16_t* ShortRow(int64_t row) const { return static_cast<uint16_t*>(weights) + row * dim; }

  // `width` is `dim`, which the caller may have as a constant.
  template <class Dim>
  void PrefetchRow(int64_t row, Dim width) const {
    if (format == Format::kFloat32) {
      Prefetch(FloatRow(row), 4 * width);
    } else {
      Prefetch(ShortRow(row), 2 * width);
    }
    for (int s = 0; s < slot_count; ++s) {
      if (slots[s].width == 1) {
        __builtin_prefetch(slots[s].Row(row));
      } else {
        Prefetch(slots[s].Row(row), 4 * width);
      }
    }
    if (stamps) __builtin_prefetch(stamps + 2 * row);
  }

  // Returns the row as float32: the stored row itself, or else `scratch` filled with it.
  float* Widen(int64_t row, float* scratch) const {
    if (format == Format::kFloat32) return FloatRow(row);
    if (format == Format::kBFloat16) return WidenAs<BFloat16>(ShortRow(row), scratch);
    return WidenAs<Float16>(ShortRow(row), scratch);
  }

  // Stores what Widen returned, with stochastic rounding. A float32 row is already in place.
  void Narrow(int64_t row, const float* values, uint32_t seed) const {
    if (format == Format::kBFloat16) NarrowAs<BFloat16>(row, values, seed);
    if (format == Format::kFloat16) NarrowAs<Float16>(row, values, seed);
  }

 private:
  template <class Short>
  float* WidenAs(const uint16_t* stored, float* out) const {
    const int64_t n = dim;
    OARLOCK_SIMD
    for (int64_t j = 0; j < n; ++j) out[j] = Short::Widen(stored[j]);
    return out;
  }

  template <class Short>
  void NarrowAs(int64_t row, const float* values, uint32_t seed) const {
    uint16_t* stored = ShortRow(row);
    const uint32_t mixed_row = Mix(static_cast<uint32_t>(row) ^ seed);
    const int32_t n = static_cast<int32_t>(dim);
    OARLOCK_SIMD
    for (int32_t j = 0; j < n; ++j) {
      stored[j] = Short::Round(values[j], Noise(mixed_row, static_cast<uint32_t>(j)));
    }
  }
};

// Consecutive bags that read one table, with their [bags, dim] vectors or gradients.
struct Segment {
  int64_t first_bag, bags, first_row, rows;
  float* vectors;

  // Every id passes this test before it is used, which is what keeps the kernels memory-safe.
  bool Holds(int32_t row) const {
    return static_cast<uint64_t>(row - first_row) < static_cast<uint64_t>(rows);
  }
};

// Bags of ids as compressed sparse rows. Each id in a bag is an entry.
struct Batch {
  const int32_t* rows;
  int64_t size;
  const int32_t* offsets;  // null: bag i is entry i
  const float* weights;    // by entry; null: all 1
  const float* scales;     // by bag; null: all 1
  std::vector<Segment> segments;

  int64_t Start(int64_t bag) const { return offsets ? offsets[bag] : bag; }
  int64_t Size(const Segment& s) const { return Start(s.first_bag + s.bags) - Start(s.first_bag); }
  float Scale(int64_t bag) const { return scales ? scales[bag] : 1.0f; }
  float Weight(int64_t entry, float scale) const {
    return weights ? weights[entry] * scale : scale;
  }
};

}  // namespace oarlock
