// The forward kernel: gather rows and pool them by bag.
//
// A group pools a few consecutive bags of one segment. It adds in the order of the batch, as the
// CPU's kernel does, so the two give the same bits.

#include "rows.cuh"
#include "threads.cuh"

namespace oarlock::cuda {
namespace {

// The blocks on a multiprocessor. They leave each thread 64 registers, which hold the kernel.
// Without this bound the compiler takes fewer, and spills.
constexpr int kLookupBlocks = 8;

struct LookupJob {
  Table table;
  Batch batch;
  Quantization quantization;
  int32_t* fence;
  int lane_bits, bags_per_group;
  SegmentList segments;
  int32_t first_blocks[SegmentList::kCapacity];  // each segment has blocks of its own
};

// The first entry of a bag. Whatever the offsets hold, it lies within the batch or at its end.
__device__ __forceinline__ int32_t Start(const Batch& batch, int32_t bag) {
  if (!batch.offsets) return bag;
  const int32_t offset = batch.offsets[bag];
  return offset < 0 ? 0 : offset > batch.size ? batch.size : offset;
}

__device__ __forceinline__ float Scale(const Batch& batch, int32_t bag) {
  return batch.scales ? batch.scales[bag] : 1.0f;
}

// Returns stored weights as a lookup sees them: widened, decayed and quantized.
template <int kWidth>
__device__ __forceinline__ Values<kWidth> Convert(const LookupJob& job, int32_t row, int32_t column,
                                                  const StoredWeights<kWidth>& stored) {
  const Table& table = job.table;
  Values<kWidth> w = stored.Widen(table.format);
  if (table.stamps) {
    Values<kWidth> slot = {};
    if (table.slots[0]) slot = Load<kWidth>(table.slots[0] + Position(table, row, column));
    RowState(table, row).CatchUp(table, slot, w);
  }
  const Quantization q = job.quantization;
  if (q.step != 0) {
    OARLOCK_UNROLL
    for (int j = 0; j < kWidth; ++j) w.at[j] = Quantize(w.at[j], q.lower, q.upper, q.step);
  }
  return w;
}

// Pools kWidth columns of the bags in [bag, last_bag). It takes their entries as one list, so that
// short bags keep as many loads in flight as long ones do.
template <int kWidth>
__device__ __forceinline__ void Pool(const LookupJob& job, const Segment& segment, int32_t bag,
                                     int32_t last_bag, int32_t column) {
  const Table& table = job.table;
  const Batch& batch = job.batch;
  const int32_t end = Start(batch, last_bag);
  int32_t bag_end = Start(batch, bag + 1);
  float scale = Scale(batch, bag);
  Values<kWidth> sum = {};
  const auto finish_bag = [&] {
    Store(segment.vectors + Position(table, bag - segment.first_bag, column), sum);
    sum = {};
    ++bag;
  };

  OARLOCK_NO_UNROLL
  for (int32_t first = Start(batch, bag); first < end; first += kRowsInFlight) {
    int32_t rows[kRowsInFlight];
    float weights[kRowsInFlight];
    StoredWeights<kWidth> stored[kRowsInFlight] = {};
    OARLOCK_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      const bool is_entry = first + k < end;
      rows[k] = is_entry ? batch.rows[first + k] : -1;
      weights[k] = is_entry && batch.weights ? batch.weights[first + k] : 1.0f;
    }
    OARLOCK_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (Holds(segment, rows[k])) stored[k].Fetch(table, Position(table, rows[k], column));
    }
    OARLOCK_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (!Holds(segment, rows[k])) continue;
      // The last bag ends at `end`, so this stops there at the latest.
      OARLOCK_NO_UNROLL
      while (first + k >= bag_end) {
        finish_bag();
        bag_end = Start(batch, bag + 1);
        scale = Scale(batch, bag);
      }
      const Values<kWidth> w = Convert(job, rows[k], column, stored[k]);
      OARLOCK_UNROLL
      for (int j = 0; j < kWidth; ++j) sum.at[j] += weights[k] * scale * w.at[j];
    }
  }
  OARLOCK_NO_UNROLL
  while (bag < last_bag) finish_bag();
}

template <int kWidth>
__global__ void __launch_bounds__(kBlockSize, kLookupBlocks) Lookup(const __grid_constant__ LookupJob job) {
  if (ThreadNumber() == 0) *job.fence = 0;
  const auto first_block = [&](int32_t i) { return job.first_blocks[i]; };
  const int32_t index = LastNotAbove(job.segments.count, blockIdx.x, first_block);
  const Segment segment = job.segments.items[index];
  const Group group(ThreadNumber() - int64_t{first_block(index)} * kBlockSize, job.lane_bits);
  const int64_t skipped = group.index * job.bags_per_group;
  if (skipped >= segment.bags) return;
  const int32_t first_bag = segment.first_bag + static_cast<int32_t>(skipped);
  const int32_t last_bag = min(first_bag + job.bags_per_group, segment.first_bag + segment.bags);
  OARLOCK_NO_UNROLL
  for (int32_t column = group.lane * kWidth; column < job.table.dim;
       column += group.lanes * kWidth) {
    Pool<kWidth>(job, segment, first_bag, last_bag, column);
  }
}

}  // namespace

cudaError_t LaunchLookup(cudaStream_t stream, const Table& table, const Batch& batch,
                         const Segments& segments, Quantization quantization, int32_t* fence) {
  if (segments.empty()) return cudaMemsetAsync(fence, 0, sizeof *fence, stream);
  const GroupShape shape(table, segments);
  const auto kernel = shape.is_vectorised ? Lookup<kVectorWidth> : Lookup<1>;
  // A group takes enough bags to have about kRowsInFlight entries.
  const auto bags_per_group = static_cast<int>(std::clamp<int64_t>(
      int64_t{kRowsInFlight} * batch.bags / std::max(batch.size, 1), 1, kRowsInFlight));
  for (size_t first = 0; first < segments.size(); first += SegmentList::kCapacity) {
    LookupJob job{table,
                  batch,
                  quantization,
                  fence,
                  shape.lane_bits,
                  bags_per_group,
                  SegmentList(segments, first),
                  {}};
    int64_t blocks = 0;
    for (int32_t i = 0; i < job.segments.count; ++i) {
      job.first_blocks[i] = static_cast<int32_t>(blocks);
      const int64_t groups = CeilDiv(job.segments.items[i].bags, bags_per_group);
      blocks += CeilDiv(groups << shape.lane_bits, kBlockSize);
    }
    OARLOCK_RETURN_IF_FAILED(Launch(stream, kernel, blocks * kBlockSize, job));
  }
  return cudaSuccess;
}

}  // namespace oarlock::cuda
