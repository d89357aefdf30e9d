// What ffi.cc hands to the kernels. ../base.py describes the arrays.
//
// All pointers are to device memory. The functions here only queue work on a stream: they neither
// wait nor allocate, so XLA may capture them in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <vector>

#include "../common/rules.h"

namespace oarlock::cuda {

// In the order of FORMATS in ../common/operands.py.
enum class Format : int32_t { kFloat32, kBFloat16, kFloat16 };

// A whole stack: its weights, its slots and, with l2, the clock and the stamps. A stamp is the
// value of the clock up to which its row has decayed. Both have a high and a low part.
struct Table {
  static constexpr int kMaxSlots = 3;

  Format format;
  int32_t rows, dim;
  void* weights;
  float* slots[kMaxSlots];  // those with a value for each weight; the rest are null
  float* row_slot;          // row-wise Adagrad's accumulator, or null
  float* stamps;            // null without l2
  const float* clock;
};

// Consecutive bags that read one table, with their [bags, dim] vectors or gradients.
struct Segment {
  float* vectors;
  int32_t first_bag, bags, first_row, rows;
};

// Segments in the order of their bags, none of which is empty.
using Segments = std::vector<Segment>;

// Bags of ids as compressed sparse rows. Each id in a bag is an entry. The host cannot check the
// rows or the offsets without waiting for the device, so the kernels trust neither.
struct Batch {
  // Far enough below 2^31 that no sum of an entry's number and a step overflows.
  static constexpr int32_t kMaxSize = 1 << 30;

  int32_t size, bags;
  const int32_t* rows;
  const int32_t* offsets;  // null: bag i is entry i
  const float* weights;    // by entry; null: all 1
  const float* scales;     // by bag; null: all 1
};

struct Quantization {
  float lower, upper, step;  // step is 0 without quantization
};

// The optimizer at one step.
struct Optimizer {
  Rule rule;
  const Hyper* hyper;
  const uint32_t* seed;  // of the stochastic rounding
};

// A batch's entries in the order of the keys that LaunchKeys gave them.
struct SortedEntries {
  const uint32_t* keys;
  const int32_t* entries;
  const int32_t* bags;  // by entry, as LaunchKeys wrote them
};

// Writes each segment's vectors, and a zero to `fence`.
cudaError_t LaunchLookup(cudaStream_t stream, const Table& table, const Batch& batch,
                         const Segments& segments, Quantization quantization, int32_t* fence);

// Writes the key by which each entry is to be sorted: its row, or else a number above all rows if
// it is padding or lies outside its table. If the batch has offsets, it also writes each one's bag.
cudaError_t LaunchKeys(cudaStream_t stream, const Batch& batch, const Segments& segments,
                       uint32_t* keys, int32_t* bags);

// How much memory LaunchUpdate needs. `idle_rows` is the table's rows if those outside the batch
// are updated too, and otherwise 0.
int64_t WorkspaceBytes(int64_t entries, int64_t dim, int64_t idle_rows);

// Sums each row's gradients and runs the rule on it, in place. `workspace` is 16-byte aligned.
cudaError_t LaunchUpdate(cudaStream_t stream, const Table& table, const Batch& batch,
                         const Segments& segments, const SortedEntries& sorted,
                         const Optimizer& optimizer, bool updates_idle_rows, void* workspace);

}  // namespace oarlock::cuda
