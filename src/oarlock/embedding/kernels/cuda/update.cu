// The backward kernels: sum each row's gradients, then run the rule once on that row, in place.
//
// 1. WriteKeys gives each entry its row as a key, by which XLA then sorts the entries.
// 2. WriteTerms turns the sorted entries into terms. The terms of one row form a run.
// 3. StepSlices cuts the terms into equal slices, one for each group, so that the work is even
//    however the ids are skewed. A run that lies within a slice takes its step at once. A run that
//    crosses an edge of the slice leaves its partial sum there as a new term.
// 4. Those new terms are sorted too, and 16 times fewer, so step 3 repeats on them until they fit
//    in one slice.
//
// The order of every sum thus follows from the batch alone, and no atomic operation is needed.

#include "step.cuh"

namespace oarlock::cuda {
namespace {

constexpr uint32_t kLastKey = ~0u;
// The terms in a slice. Each has a bit in a 32-bit word.
constexpr int kSliceSize = 32;
// The blocks on a multiprocessor. They leave each thread 72 registers, which hold any rule's step.
constexpr int kStepBlocks = 7;

struct KeysJob {
  Batch batch;
  uint32_t* keys;
  int32_t* bags;
  bool is_first_launch;
  SegmentList segments;
};

__global__ void __launch_bounds__(kBlockSize) WriteKeys(const __grid_constant__ KeysJob job) {
  const Batch& batch = job.batch;
  if (ThreadNumber() >= batch.size) return;
  const auto entry = static_cast<int32_t>(ThreadNumber());
  int32_t bag = entry;
  if (batch.offsets) {
    // Padding gets a bag that no segment has.
    bag = LastNotAbove(batch.bags + 1, entry, [&](int32_t b) { return batch.offsets[b]; });
    job.bags[entry] = bag;
  }
  const int32_t row = batch.rows[entry], index = job.segments.Find(bag);
  if (index >= 0 && Holds(job.segments.items[index], row)) {
    job.keys[entry] = static_cast<uint32_t>(row);
  } else if (job.is_first_launch) {
    job.keys[entry] = kLastKey;
  }
}

struct TermsJob {
  Batch batch;
  SortedEntries sorted;
  int32_t dim;
  Term* terms;
  uint8_t* touched;  // unless null, it gets a 1 for every row that has a term
  SegmentList segments;
};

__global__ void __launch_bounds__(kBlockSize) WriteTerms(const __grid_constant__ TermsJob job) {
  const Batch& batch = job.batch;
  const int64_t i = ThreadNumber();
  if (i >= batch.size) return;
  const uint32_t key = job.sorted.keys[i];
  if (key == kLastKey) {
    job.terms[i] = {nullptr, 0, kNoRow};
    return;
  }
  const int32_t entry = job.sorted.entries[i];
  const int32_t bag = batch.offsets ? job.sorted.bags[entry] : entry;
  const int32_t index = job.segments.Find(bag);
  if (index < 0) return;  // another launch has its segment
  const Segment& segment = job.segments.items[index];
  const float weight = batch.weights ? batch.weights[entry] : 1.0f;
  const float scale = batch.scales ? batch.scales[bag] : 1.0f;
  const float* gradient = segment.vectors + int64_t{bag - segment.first_bag} * job.dim;
  job.terms[i] = {gradient, weight * scale, static_cast<int32_t>(key)};
  if (job.touched) job.touched[key] = 1;
}

struct SlicesJob {
  Table table;
  Optimizer optimizer;
  int lane_bits;
  const Term* terms;
  int32_t count;
  // Each slice has two of both, for its left and its right edge. A lone slice needs none.
  Term* edge_terms;
  float* edge_sums;
};

template <int kWidth>
__global__ void __launch_bounds__(kBlockSize, kStepBlocks) StepSlices(const __grid_constant__ SlicesJob job) {
  const Group group(ThreadNumber(), job.lane_bits);
  if (group.index * kSliceSize >= job.count) return;
  const auto skipped = static_cast<int32_t>(group.index * kSliceSize);
  const Term* terms = job.terms + skipped;
  const int size = min(kSliceSize, job.count - skipped);

  // The lanes find the ends of the runs together, which also brings the terms into the cache.
  uint32_t run_ends = 0;
  OARLOCK_NO_UNROLL
  for (int i = group.lane; i < size; i += group.lanes) {
    if (i + 1 == size || terms[i].row != terms[i + 1].row) run_ends |= 1u << i;
  }
  const int32_t first_row = terms[0].row, last_row = terms[size - 1].row;
  const bool crosses_left = skipped > 0 && terms[-1].row == first_row;
  const bool crosses_right = skipped + size < job.count && terms[size].row == last_row;
  run_ends = group.Or(run_ends);

  const int32_t left_edge = 2 * (skipped / kSliceSize);
  const auto edge_sum = [&](int side) {
    return job.edge_sums + Position(job.table, left_edge + side, 0);
  };
  if (job.edge_terms && group.lane == 0) {
    // A run that crosses both edges leaves its sum at the left one. It has a term of zeros at the
    // right one, so that its new terms are all neighbours.
    const bool crosses_both = crosses_left && first_row == last_row;
    Term* edges = job.edge_terms + left_edge;
    edges[0] = {edge_sum(0), 1, crosses_left ? first_row : kNoRow};
    edges[1] = {crosses_both ? nullptr : edge_sum(1), 1, crosses_right ? last_row : kNoRow};
  }

  for (int begin = 0, end; run_ends != 0; begin = end, run_ends &= run_ends - 1) {
    end = __ffs(run_ends);
    const int32_t row = terms[begin].row;
    if (row == kNoRow) continue;
    const bool is_at_left = begin == 0 && crosses_left, is_at_right = end == size && crosses_right;
    if (!is_at_left && !is_at_right) {
      StepRow<kWidth>(job.table, job.optimizer, group, row, terms + begin, end - begin);
      continue;
    }
    float* sum = edge_sum(is_at_left ? 0 : 1);
    OARLOCK_NO_UNROLL
    for (int32_t column = group.lane * kWidth; column < job.table.dim;
         column += group.lanes * kWidth) {
      Store(sum + column, SumTerms<kWidth>(terms + begin, end - begin, column));
    }
  }
}

struct IdleRowsJob {
  Table table;
  Optimizer optimizer;
  int lane_bits;
  const uint8_t* touched;
};

// Gives a zero gradient to every row that the batch did not touch, for non-lazy rules.
template <int kWidth>
__global__ void __launch_bounds__(kBlockSize, kStepBlocks)
    StepIdleRows(const __grid_constant__ IdleRowsJob job) {
  const Group group(ThreadNumber(), job.lane_bits);
  if (group.index >= job.table.rows || job.touched[group.index]) return;
  StepRow<kWidth>(job.table, job.optimizer, group, static_cast<int32_t>(group.index), nullptr, 0);
}

// How many terms StepSlices leaves of `count`.
int64_t EdgeCount(int64_t count) { return count > kSliceSize ? 2 * CeilDiv(count, kSliceSize) : 0; }

// Where the parts of the workspace start, in bytes. The terms of all rounds come first.
struct WorkspaceLayout {
  int64_t edge_sums, touched, end;

  WorkspaceLayout(int64_t entries, int64_t dim, int64_t idle_rows) {
    int64_t edges = 0;
    for (int64_t count = EdgeCount(entries); count > 0; count = EdgeCount(count)) edges += count;
    edge_sums = (entries + edges) * int64_t{sizeof(Term)};
    touched = edge_sums + edges * dim * int64_t{sizeof(float)};
    end = touched + idle_rows;
  }
};

}  // namespace

cudaError_t LaunchKeys(cudaStream_t stream, const Batch& batch, const Segments& segments,
                       uint32_t* keys, int32_t* bags) {
  // Even without segments there is one launch, since every entry needs a key.
  for (size_t first = 0; first == 0 || first < segments.size(); first += SegmentList::kCapacity) {
    const KeysJob job{batch, keys, bags, first == 0, SegmentList(segments, first)};
    OARLOCK_RETURN_IF_FAILED(Launch(stream, WriteKeys, batch.size, job));
  }
  return cudaSuccess;
}

int64_t WorkspaceBytes(int64_t entries, int64_t dim, int64_t idle_rows) {
  return WorkspaceLayout(entries, dim, idle_rows).end;
}

cudaError_t LaunchUpdate(cudaStream_t stream, const Table& table, const Batch& batch,
                         const Segments& segments, const SortedEntries& sorted,
                         const Optimizer& optimizer, bool updates_idle_rows, void* workspace) {
  const WorkspaceLayout layout(batch.size, table.dim, updates_idle_rows ? table.rows : 0);
  auto* bytes = static_cast<uint8_t*>(workspace);
  auto* terms = reinterpret_cast<Term*>(bytes);
  auto* edge_sums = reinterpret_cast<float*>(bytes + layout.edge_sums);
  uint8_t* touched = updates_idle_rows ? bytes + layout.touched : nullptr;
  if (touched) OARLOCK_RETURN_IF_FAILED(cudaMemsetAsync(touched, 0, table.rows, stream));

  for (size_t first = 0; first < segments.size(); first += SegmentList::kCapacity) {
    const TermsJob job{batch, sorted, table.dim, terms, touched, SegmentList(segments, first)};
    OARLOCK_RETURN_IF_FAILED(Launch(stream, WriteTerms, batch.size, job));
  }

  const GroupShape shape(table, segments);
  const auto step_slices = shape.is_vectorised ? StepSlices<kVectorWidth> : StepSlices<1>;
  for (int64_t count = segments.empty() ? 0 : batch.size; count > 0; count = EdgeCount(count)) {
    Term* edge_terms = EdgeCount(count) > 0 ? terms + count : nullptr;
    const SlicesJob job{table,      optimizer, shape.lane_bits, terms, static_cast<int32_t>(count),
                        edge_terms, edge_sums};
    const int64_t threads = CeilDiv(count, kSliceSize) << shape.lane_bits;
    OARLOCK_RETURN_IF_FAILED(Launch(stream, step_slices, threads, job));
    terms = edge_terms;
    edge_sums += EdgeCount(count) * table.dim;
  }

  if (!touched) return cudaSuccess;
  const auto step_idle_rows = shape.is_vectorised ? StepIdleRows<kVectorWidth> : StepIdleRows<1>;
  const IdleRowsJob job{table, optimizer, shape.lane_bits, touched};
  return Launch(stream, step_idle_rows, int64_t{table.rows} << shape.lane_bits, job);
}

}  // namespace oarlock::cuda
