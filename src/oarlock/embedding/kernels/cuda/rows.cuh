// Moves a lane's columns of a row between memory and registers.
#pragma once

#include <cstdint>

#include "../common/numerics.h"
#include "launch.h"

// Arrays stay in registers only if every loop over them is unrolled.
#define OARLOCK_UNROLL _Pragma("unroll")
// For a loop that mostly runs once or twice. Unrolling it would only cost registers.
#define OARLOCK_NO_UNROLL _Pragma("unroll 1")

namespace oarlock::cuda {

// Neighbouring values, aligned so that one instruction moves them all.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

template <int kWidth>
using Values = Pack<float, kWidth>;

template <int kCount, class T>
__device__ __forceinline__ Pack<T, kCount> Load(const T* from) {
  return *reinterpret_cast<const Pack<T, kCount>*>(from);
}

template <int kCount, class T>
__device__ __forceinline__ void Store(T* to, Pack<T, kCount> values) {
  *reinterpret_cast<Pack<T, kCount>*>(to) = values;
}

// Every id passes this test before it is used, which is what keeps the kernels memory-safe.
__device__ __forceinline__ bool Holds(const Segment& segment, int32_t row) {
  return row >= segment.first_row && row - segment.first_row < segment.rows;
}

// Where a value lies in an array of the table's shape, which may have more than 2^32 of them.
__device__ __forceinline__ uint64_t Position(const Table& table, int32_t row, int32_t column) {
  // Without signs this is one instruction.
  const uint64_t start = uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(table.dim);
  return start + static_cast<uint32_t>(column);
}

// Weights as they are stored. Converting them is a step of its own, so that a lane can ask for
// several rows before it has to wait for one. 16-bit values lie two to a word.
template <int kWidth>
struct StoredWeights {
  Pack<uint32_t, kWidth> words;

  __device__ __forceinline__ void Fetch(const Table& table, uint64_t position) {
    if (table.format == Format::kFloat32) {
      words = Load<kWidth>(static_cast<const uint32_t*>(table.weights) + position);
    } else if constexpr (kWidth == 1) {
      words.at[0] = static_cast<const uint16_t*>(table.weights)[position];
    } else {
      const auto pairs =
          Load<kWidth / 2>(static_cast<const uint32_t*>(table.weights) + position / 2);
      OARLOCK_UNROLL
      for (int j = 0; j < kWidth / 2; ++j) words.at[j] = pairs.at[j];
    }
  }

  __device__ __forceinline__ Values<kWidth> Widen(Format format) const {
    if (format == Format::kBFloat16) return WidenAs<BFloat16>();
    if (format == Format::kFloat16) return WidenAs<Float16>();
    Values<kWidth> values;
    OARLOCK_UNROLL
    for (int j = 0; j < kWidth; ++j) values.at[j] = BitCast<float>(words.at[j]);
    return values;
  }

 private:
  template <class Short>
  __device__ __forceinline__ Values<kWidth> WidenAs() const {
    Values<kWidth> values;
    OARLOCK_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      values.at[j] = Short::Widen(static_cast<uint16_t>(words.at[j / 2] >> (j % 2 * 16)));
    }
    return values;
  }
};

// Stores weights in the table's format. 16-bit ones are rounded stochastically.
template <int kWidth>
__device__ __forceinline__ void StoreWeights(const Table& table, int32_t row, int32_t column,
                                             Values<kWidth> w, const uint32_t* seed) {
  const uint64_t position = Position(table, row, column);
  if (table.format == Format::kFloat32)
    return Store(static_cast<float*>(table.weights) + position, w);
  const uint32_t mixed_row = Mix(static_cast<uint32_t>(row) ^ *seed);
  Pack<uint16_t, kWidth> rounded;
  OARLOCK_UNROLL
  for (int j = 0; j < kWidth; ++j) {
    const uint32_t noise = Noise(mixed_row, static_cast<uint32_t>(column + j));
    rounded.at[j] = table.format == Format::kBFloat16 ? BFloat16::Round(w.at[j], noise)
                                                      : Float16::Round(w.at[j], noise);
  }
  Store(static_cast<uint16_t*>(table.weights) + position, rounded);
}

// What is kept once for a whole row. Every lane of its group reads it.
struct RowState {
  float elapsed = 0;      // how far the l2 clock has moved since the row last decayed
  float accumulator = 1;  // row-wise Adagrad's

  __device__ __forceinline__ RowState(const Table& table, int32_t row) {
    if (table.row_slot) accumulator = table.row_slot[row];
    if (table.stamps) {
      const float* stamp = table.stamps + 2 * int64_t{row};
      elapsed = (table.clock[0] - stamp[0]) + (table.clock[1] - stamp[1]);
    }
  }

  // Applies the l2 decay that the row has missed. `slot` is its first slot, if the table has one,
  // which is then Adagrad's accumulator.
  template <int kWidth>
  __device__ __forceinline__ void CatchUp(const Table& table, const Values<kWidth>& slot,
                                          Values<kWidth>& w) const {
    if (table.slots[0]) {
      OARLOCK_UNROLL
      for (int j = 0; j < kWidth; ++j) w.at[j] += w.at[j] * DecayLoss(elapsed, slot.at[j]);
    } else {
      const float loss = DecayLoss(elapsed, accumulator);
      OARLOCK_UNROLL
      for (int j = 0; j < kWidth; ++j) w.at[j] += w.at[j] * loss;
    }
  }
};

}  // namespace oarlock::cuda
