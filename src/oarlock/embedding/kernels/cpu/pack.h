// Checks a batch of ids and packs it into one buffer, for `Embedding.prepare`. It runs on the host,
// whatever device the tables are on. prepare/_native.py fills in the structs, whose fields are all
// 64-bit integers for that reason, and prepare/_packing.py defines the result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "simd.h"

namespace oarlock {

// A caller's array of 32-bit or 64-bit integers, which need not be aligned.
struct Integers {
  int64_t address, size, stride_bytes, item_bytes;
};

// What the caller gave for one feature. `lengths` and `weights` are zero where it gave none.
struct FeatureArrays {
  Integers values, lengths;
  int64_t weights_address;  // contiguous float32, one for each value
};

enum class FeatureForm : int64_t { kArray, kPooled, kSequences };
enum class Combiner : int64_t { kSum, kMean, kSqrtN };

// A field named `..._start` is a position in the buffer, in words, or this for an absent array.
constexpr int64_t kAbsent = -1;

struct FeatureSpec {
  FeatureForm form;
  Combiner combiner;
  int64_t first_row, rows, tolerates_invalid;
  int64_t sequence_length, lengths_start;
  int64_t counts_start;  // of two words: the invalid and the truncated ids
};

struct StackSpec {
  int64_t features, size;
  int64_t rows_start, offsets_start, weights_start, scales_start;
};

// Writes `shift` plus each integer that is in [0, limit), and -1 for any other.
struct NarrowJob {
  static constexpr int64_t kChunk = 128, kLookAhead = 512;

  Integers from;
  uint32_t limit, shift;
  int32_t* out;
  int64_t* rejected;

  template <int kLanes>
  void Run(int64_t /*task*/) const {
    *rejected = from.item_bytes == 8 ? RunAs<uint64_t>() : RunAs<uint32_t>();
  }

  // Read as unsigned, a negative integer is a huge one, so one comparison checks both ends.
  template <class Unsigned>
  int64_t RunAs() const {
    // The constant stride of the first call lets it vectorise.
    constexpr int64_t kContiguous = sizeof(Unsigned);
    if (from.stride_bytes == kContiguous) return RunWithStride<Unsigned>(kContiguous);
    return RunWithStride<Unsigned>(from.stride_bytes);
  }

  template <class Unsigned>
  int64_t RunWithStride(int64_t stride) const {
    const char* data = reinterpret_cast<const char*>(from.address);
    int32_t* __restrict results = out;
    const int64_t size = from.size;
    const uint32_t end = limit, first = shift;
    uint32_t count = 0;
    for (int64_t start = 0; start < size; start += kChunk) {
      // The CPU's own prefetcher stops at the end of every page.
      if (stride == sizeof(Unsigned) && start + kLookAhead + kChunk <= size) {
        Prefetch(data + (start + kLookAhead) * stride, kChunk * stride);
      }
      const int64_t stop = std::min(size, start + kChunk);
      for (int64_t i = start; i < stop; ++i) {
        Unsigned value;
        std::memcpy(&value, data + i * stride, sizeof value);
        const auto low = static_cast<uint32_t>(value);
        const auto high = static_cast<uint32_t>(uint64_t{value} >> 32);
        const bool is_inside = (high == 0) & (low < end);
        results[i] = is_inside ? static_cast<int32_t>(low + first) : -1;
        count += !is_inside;
      }
    }
    return count;
  }
};

// Packs the features of one stack, one after another. The caller's arrays are read once, and all
// that follows works on the copy. So even a thread that changes them meanwhile can cause no wild
// access.
class StackPacker {
 public:
  StackPacker(const StackSpec& stack, int32_t* buffer, int lanes)
      : buffer_(buffer),
        lanes_(lanes),
        size_(stack.size),
        rows_(At<int32_t>(stack.rows_start)),
        offsets_(At<int32_t>(stack.offsets_start)),
        weights_(At<float>(stack.weights_start)),
        scales_(At<float>(stack.scales_start)) {
    if (offsets_) offsets_[0] = 0;
  }

  // Returns false if the feature's ids must be refused.
  bool Add(const FeatureSpec& spec, const FeatureArrays& arrays) {
    int32_t* counts = At<int32_t>(spec.counts_start);
    counts[0] = counts[1] = 0;
    if (spec.form == FeatureForm::kSequences) return AddSequences(spec, arrays, counts);
    const int64_t size = arrays.values.size;
    if (size > size_ - entry_ || !CheckIds(spec, arrays.values, rows_ + entry_, counts)) {
      return false;
    }
    if (spec.form == FeatureForm::kPooled) return AddPooled(spec, arrays);
    AddBagsOfOne(size);
    return true;
  }

  void Pad() {
    std::fill(rows_ + entry_, rows_ + size_, -1);
    if (weights_) std::fill(weights_ + entry_, weights_ + size_, 1.0f);
  }

 private:
  template <class Word>
  Word* At(int64_t start) const {
    return start == kAbsent ? nullptr : reinterpret_cast<Word*>(buffer_ + start);
  }

  // Runs a NarrowJob, and returns how many integers it rejected.
  int64_t Narrow(const Integers& from, int64_t limit, int64_t shift, int32_t* out) const {
    int64_t rejected = 0;
    const NarrowJob job{from, static_cast<uint32_t>(limit), static_cast<uint32_t>(shift), out,
                        &rejected};
    RunVectorised(lanes_, job, 0);
    return rejected;
  }

  // Turns ids into rows of the stack, and counts those that lie outside their table.
  bool CheckIds(const FeatureSpec& spec, const Integers& ids, int32_t* out, int32_t* counts) const {
    counts[0] = static_cast<int32_t>(Narrow(ids, spec.rows, spec.first_row, out));
    return counts[0] == 0 || spec.tolerates_invalid;
  }

  // Copies the lengths, and says whether they divide up exactly the feature's values.
  bool CheckLengths(const FeatureArrays& arrays, int32_t* out) const {
    if (Narrow(arrays.lengths, arrays.values.size + 1, 0, out)) return false;
    int64_t total = 0;
    for (int64_t bag = 0; bag < arrays.lengths.size; ++bag) total += out[bag];
    return total == arrays.values.size;
  }

  // Makes a bag of each of the next `count` entries, whose rows are written already.
  void AddBagsOfOne(int64_t count) {
    if (offsets_) {
      int32_t* ends = offsets_ + bag_ + 1;
      const auto first_end = static_cast<int32_t>(entry_ + 1);
      for (int32_t i = 0; i < static_cast<int32_t>(count); ++i) ends[i] = first_end + i;
    }
    if (weights_) std::fill_n(weights_ + entry_, count, 1.0f);
    if (scales_) std::fill_n(scales_ + bag_, count, 1.0f);
    entry_ += count;
    bag_ += count;
  }

  bool AddPooled(const FeatureSpec& spec, const FeatureArrays& arrays) {
    const int64_t size = arrays.values.size, bags = arrays.lengths.size;
    // The lengths wait in the place of the offsets, which are their running sum.
    int32_t* lengths = offsets_ + bag_ + 1;
    if (!CheckLengths(arrays, lengths)) return false;
    const float* weights = nullptr;
    if (arrays.weights_address) {
      weights = weights_ + entry_;
      std::memcpy(weights_ + entry_, reinterpret_cast<void*>(arrays.weights_address), 4 * size);
      if (!AreFinite(weights, size)) return false;
    } else if (weights_) {
      std::fill_n(weights_ + entry_, size, 1.0f);
    }
    if (scales_) WriteScales(spec.combiner, lengths, bags, weights, scales_ + bag_);
    auto end = static_cast<int32_t>(entry_);
    for (int64_t bag = 0; bag < bags; ++bag) lengths[bag] = end += lengths[bag];
    entry_ += size;
    bag_ += bags;
    return true;
  }

  bool AddSequences(const FeatureSpec& spec, const FeatureArrays& arrays, int32_t* counts) {
    const int64_t positions = spec.sequence_length, bags = arrays.lengths.size;
    int32_t* lengths = At<int32_t>(spec.lengths_start);
    // Ids that are cut off are checked too.
    std::vector<int32_t> rows(arrays.values.size);
    if (bags * positions > size_ - entry_ || !CheckLengths(arrays, lengths) ||
        !CheckIds(spec, arrays.values, rows.data(), counts)) {
      return false;
    }
    const int32_t* next = rows.data();
    for (int64_t bag = 0; bag < bags; ++bag) {
      const int32_t kept = std::min(lengths[bag], static_cast<int32_t>(positions));
      int32_t* out = rows_ + entry_ + bag * positions;
      std::fill(std::copy_n(next, kept, out), out + positions, -1);
      next += lengths[bag];
      counts[1] += lengths[bag] - kept;
      lengths[bag] = kept;
    }
    AddBagsOfOne(bags * positions);
    return true;
  }

  static bool AreFinite(const float* values, int64_t size) {
    int32_t others = 0;
    for (int64_t i = 0; i < size; ++i) others += !(std::fabs(values[i]) < INFINITY);
    return others == 0;
  }

  // The arithmetic is in doubles and in order, so that it gives the bits of `bag_scales`.
  static void WriteScales(Combiner combiner, const int32_t* lengths, int64_t bags,
                          const float* weights, float* out) {
    const bool is_mean = combiner == Combiner::kMean;
    const auto scale = [is_mean](double total) {
      const double inverse = 1 / (is_mean ? total : std::sqrt(total));
      return static_cast<float>(total == 0 ? 0 : inverse);
    };
    if (combiner == Combiner::kSum) {
      std::fill_n(out, bags, 1.0f);
    } else if (!weights) {
      // Most bags are short, and a division takes longer than all else that is done for one.
      constexpr int32_t kShort = 32;
      float of_short[kShort];
      for (int32_t length = 0; length < kShort; ++length) of_short[length] = scale(length);
      for (int64_t bag = 0; bag < bags; ++bag) {
        out[bag] = lengths[bag] < kShort ? of_short[lengths[bag]] : scale(lengths[bag]);
      }
    } else {
      for (int64_t bag = 0; bag < bags; ++bag) {
        double total = 0;
        for (const float* end = weights + lengths[bag]; weights < end; ++weights) {
          const double weight = *weights;
          total += is_mean ? weight : weight * weight;
        }
        out[bag] = scale(total);
      }
    }
  }

  int32_t* const buffer_;
  const int lanes_;
  const int64_t size_;
  int32_t *const rows_, *const offsets_;
  float *const weights_, *const scales_;
  int64_t entry_ = 0, bag_ = 0;
};

// `specs` and `arrays` list the features stack by stack. Returns false if the batch must be
// refused, and leaves it to the checks in Python to say why.
inline bool PackBatch(const StackSpec* stacks, int64_t stack_count, const FeatureSpec* specs,
                      const FeatureArrays* arrays, int32_t* buffer, int lanes) {
  for (int64_t s = 0; s < stack_count; ++s) {
    StackPacker packer(stacks[s], buffer, lanes);
    for (int64_t f = 0; f < stacks[s].features; ++f) {
      if (!packer.Add(*specs++, *arrays++)) return false;
    }
    packer.Pad();
  }
  return true;
}

}  // namespace oarlock
