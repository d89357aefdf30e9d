// How the kernels deal out work to threads.
//
// A row belongs to a group: 1, 2, 4, ... or 32 neighbouring threads of a warp, which are its lanes.
// A lane holds kWidth neighbouring columns at a time. kWidth is 4 where rows allow 16-byte loads,
// and otherwise 1. Groups never wait for each other, and there is no shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "launch.h"

// Returns the status of a CUDA call from the enclosing function, unless it is a success.
#define OARLOCK_RETURN_IF_FAILED(call) \
  if (const cudaError_t status = (call); status != cudaSuccess) return status

namespace oarlock::cuda {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 128;
constexpr int kVectorWidth = 4;
// How many rows a lane asks for before it uses the first, to hide the latency of memory.
constexpr int kRowsInFlight = 4;

inline int64_t CeilDiv(int64_t count, int64_t parts) { return (count + parts - 1) / parts; }

// Queues `kernel` on at least `threads` threads.
template <class Job>
cudaError_t Launch(cudaStream_t stream, void (*kernel)(Job), int64_t threads, Job job) {
  static_assert(sizeof job <= 4096, "a kernel's parameters must fit in 4 KB");
  if (threads == 0) return cudaSuccess;
  void* arguments[] = {&job};
  const dim3 blocks(static_cast<unsigned>(CeilDiv(threads, kBlockSize)));
  return cudaLaunchKernel(kernel, blocks, dim3(kBlockSize), arguments, 0, stream);
}

__device__ __forceinline__ int64_t ThreadNumber() {
  return int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
}

// The size of the groups for one table and batch.
struct GroupShape {
  bool is_vectorised;  // whether kWidth is kVectorWidth
  int lane_bits;       // a group has 2^lane_bits lanes

  GroupShape(const Table& table, const Segments& segments) {
    auto addresses = reinterpret_cast<uintptr_t>(table.weights);
    for (const float* slot : table.slots) addresses |= reinterpret_cast<uintptr_t>(slot);
    for (const Segment& s : segments) addresses |= reinterpret_cast<uintptr_t>(s.vectors);
    is_vectorised = table.dim % kVectorWidth == 0 && addresses % (4 * kVectorWidth) == 0;
    const int wanted = std::min(is_vectorised ? table.dim / kVectorWidth : table.dim, kWarpSize);
    lane_bits = 0;
    while (1 << lane_bits < wanted) ++lane_bits;
  }
};

// A thread's view of its group. All lanes must call Sync, Sum and Or together.
struct Group {
  int64_t index;
  int lane, lanes;

  __device__ __forceinline__ Group(int64_t thread, int lane_bits)
      : index(thread >> lane_bits),
        lane(static_cast<int>(thread) & ((1 << lane_bits) - 1)),
        lanes(1 << lane_bits) {}

  __device__ __forceinline__ void Sync() const { __syncwarp(Mask()); }

  // Adds in a fixed tree, and gives every lane the same bits.
  __device__ __forceinline__ float Sum(float value) const {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(Mask(), value, distance);
    }
    return value;
  }

  __device__ __forceinline__ uint32_t Or(uint32_t bits) const {
    return __reduce_or_sync(Mask(), bits);
  }

 private:
  // Which threads of the warp are in the group.
  __device__ __forceinline__ uint32_t Mask() const {
    return ~0u >> (kWarpSize - lanes) << (threadIdx.x % kWarpSize - lane);
  }
};

// Returns the last i in [0, count) with key(i) <= value, or -1 if there is none. If the keys do
// not rise the answer is arbitrary, but it is still in that range.
template <class Key>
__device__ __forceinline__ int32_t LastNotAbove(int32_t count, int32_t value, Key key) {
  int32_t low = -1, high = count;
  while (high - low > 1) {
    const int32_t middle = low + (high - low) / 2;
    if (key(middle) <= value) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// The segments of one launch. They travel as its parameters, which need no copy to the device and
// stay valid in a CUDA graph. More segments than fit take further launches.
struct SegmentList {
  static constexpr size_t kCapacity = 128;

  int32_t count;
  Segment items[kCapacity];

  // Takes as many as fit, from segments[first] on.
  SegmentList(const Segments& segments, size_t first)
      : count(static_cast<int32_t>(std::min(kCapacity, segments.size() - first))), items{} {
    std::copy_n(segments.begin() + first, count, items);
  }

  // Returns the index of the segment that has `bag`, or -1.
  __device__ __forceinline__ int32_t Find(int32_t bag) const {
    const int32_t i = LastNotAbove(count, bag, [&](int32_t k) { return items[k].first_bag; });
    return i >= 0 && bag - items[i].first_bag < items[i].bags ? i : -1;
  }
};

}  // namespace oarlock::cuda
