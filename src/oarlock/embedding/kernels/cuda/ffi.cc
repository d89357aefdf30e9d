// The entry points that XLA calls. Shapes are checked here, and ids and offsets in the kernels.

#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch.h"
#include "xla/ffi/api/ffi.h"

namespace oarlock::cuda {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Words = ffi::Buffer<ffi::U32>;
using Buffers = std::vector<ffi::AnyBuffer>;
// Four numbers for each segment, in the order of the fields of `Segment` in ../base.py.
using SegmentNumbers = ffi::Span<const int64_t>;

constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max();

// Fails the call with `message` unless a condition holds. Guarded turns that into an XLA error.
void Require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Runs `launch`, and returns its failure or any exception as an error, since none may reach XLA.
template <class Launch>
ffi::Error Guarded(Launch launch) {
  try {
    const cudaError_t status = launch();
    if (status == cudaSuccess) return ffi::Error::Success();
    return ffi::Error::Internal(std::string("Oarlock's CUDA kernel did not start: ") +
                                cudaGetErrorString(status));
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

template <class Buffer>
int64_t Count(const Buffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

// An empty array stands for an absent one.
template <class Buffer>
auto DataOrNull(const Buffer& buffer) {
  return Count(buffer) ? buffer.typed_data() : nullptr;
}

// Returns the data of a buffer, after checking that it holds exactly `count` floats.
float* FloatData(const ffi::AnyBuffer& buffer, int64_t count) {
  Require(buffer.element_type() == ffi::F32 && Count(buffer) == count,
          "a buffer has the wrong type or size");
  return static_cast<float*>(buffer.untyped_data());
}

Buffers List(const ffi::RemainingArgs& args, size_t first = 0) {
  Buffers buffers;
  for (size_t i = first; i < args.size(); ++i) buffers.push_back(*args.get<ffi::AnyBuffer>(i));
  return buffers;
}

Buffers List(const ffi::RemainingRets& results) {
  Buffers buffers;
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  return buffers;
}

// `stored` is the weights, then the slots, then the stamps if there is a clock.
Table ParseTable(int32_t format, const Floats& clock, Buffers stored) {
  Require(format >= 0 && format <= 2, "unknown format");
  Require(!stored.empty() && stored[0].dimensions().size() == 2, "a table must be a matrix");
  Require(stored[0].element_type() == (format ? ffi::U16 : ffi::F32), "wrong table type");
  const int64_t rows = stored[0].dimensions()[0], dim = stored[0].dimensions()[1];
  Require(rows <= kMaxRows && dim <= Batch::kMaxSize, "the table is too large");
  Table table = {};
  table.format = static_cast<Format>(format);
  table.rows = static_cast<int32_t>(rows);
  table.dim = static_cast<int32_t>(dim);
  table.weights = stored[0].untyped_data();
  if (Count(clock)) {
    Require(Count(clock) == 2 && stored.size() > 1, "a clock needs two parts and stamps");
    table.clock = clock.typed_data();
    table.stamps = FloatData(stored.back(), 2 * rows);
    stored.pop_back();
  }
  Require(stored.size() <= 1 + Table::kMaxSlots, "too many slots");
  if (stored.size() == 2 && stored[1].dimensions().size() == 1) {
    table.row_slot = FloatData(stored[1], rows);
    return table;
  }
  for (size_t i = 1; i < stored.size(); ++i) table.slots[i - 1] = FloatData(stored[i], rows * dim);
  return table;
}

Batch ParseBatch(const Ints& rows, const Ints& offsets) {
  const int64_t bags = Count(offsets) ? Count(offsets) - 1 : Count(rows);
  Require(Count(rows) <= Batch::kMaxSize && bags <= Batch::kMaxSize, "too many ids in one batch");
  return {static_cast<int32_t>(Count(rows)),
          static_cast<int32_t>(bags),
          rows.typed_data(),
          DataOrNull(offsets),
          nullptr,
          nullptr};
}

Batch ParseBatch(const Ints& rows, const Ints& offsets, const Floats& weights,
                 const Floats& scales) {
  Batch batch = ParseBatch(rows, offsets);
  batch.weights = DataOrNull(weights);
  batch.scales = DataOrNull(scales);
  Require(!batch.weights || Count(weights) == batch.size, "one weight is needed for each id");
  Require(!batch.scales || Count(scales) >= batch.bags, "one scale is needed for each bag");
  return batch;
}

// Returns the segments that have bags. vectors(i, bags) gives the buffer of segment i.
template <class Vectors>
Segments ParseSegments(SegmentNumbers numbers, const Batch& batch, int64_t table_rows,
                       Vectors vectors) {
  Segments segments;
  int64_t next_bag = 0;
  for (size_t i = 0; i < numbers.size() / 4; ++i) {
    const int64_t first_bag = numbers[4 * i], bags = numbers[4 * i + 1];
    const int64_t first_row = numbers[4 * i + 2], rows = numbers[4 * i + 3];
    Require(first_bag >= next_bag && bags >= 0 && bags <= batch.bags - first_bag &&
                first_row >= 0 && rows >= 0 && rows <= table_rows - first_row,
            "a segment lies outside the batch or the table");
    next_bag = first_bag + bags;
    if (bags == 0) continue;
    segments.push_back({vectors(i, bags), static_cast<int32_t>(first_bag),
                        static_cast<int32_t>(bags), static_cast<int32_t>(first_row),
                        static_cast<int32_t>(rows)});
  }
  return segments;
}

Segments ParseSegments(SegmentNumbers numbers, const Batch& batch, const Table& table,
                       const Buffers& vectors) {
  Require(numbers.size() == 4 * vectors.size(), "one buffer is needed for each segment");
  return ParseSegments(numbers, batch, table.rows, [&](size_t i, int64_t bags) {
    return FloatData(vectors[i], bags * table.dim);
  });
}

// The fence operand only orders this call after others. The fence that it returns is zero too.
ffi::Error Lookup(cudaStream_t stream, SegmentNumbers segments, int32_t format, Ints /*fence*/,
                  Floats clock, Ints rows, Ints offsets, Floats weights, Floats scales, float lower,
                  float upper, float spacing, ffi::RemainingArgs stored, ffi::Result<Ints> fence,
                  ffi::RemainingRets vectors) {
  return Guarded([&] {
    const Table table = ParseTable(format, clock, List(stored));
    const Batch batch = ParseBatch(rows, offsets, weights, scales);
    Require(Count(*fence) == 1, "the fence must be a scalar");
    return LaunchLookup(stream, table, batch, ParseSegments(segments, batch, table, List(vectors)),
                        {lower, upper, spacing}, fence->typed_data());
  });
}

// The first half of an update. It reads no table and no gradient, so XLA may run it at any time.
ffi::Error Keys(cudaStream_t stream, SegmentNumbers segments, Ints rows, Ints offsets,
                ffi::Result<Words> keys, ffi::Result<Ints> bags) {
  return Guarded([&] {
    const Batch batch = ParseBatch(rows, offsets);
    Require(Count(*keys) == batch.size && (!batch.offsets || Count(*bags) == batch.size),
            "each id needs a key and a bag");
    const auto no_vectors = [](size_t, int64_t) -> float* { return nullptr; };
    return LaunchKeys(stream, batch, ParseSegments(segments, batch, kMaxRows, no_vectors),
                      keys->typed_data(), bags->typed_data());
  });
}

// Updates the stack in place. `keys`, `entries` and `bags` come from Keys, for the same batch and
// segments. `rest` starts with the stack's arrays, which `results` alias, and ends with a gradient
// for each segment. The workspace is a result because a CUDA graph may use no other memory.
ffi::Error Update(cudaStream_t stream, SegmentNumbers segments, int32_t format, Ints /*fence*/,
                  Floats clock, Ints rows, Ints offsets, Floats weights, Floats scales,
                  int32_t rule, bool idle_rows, Floats hyper, Words seed, Words keys, Ints entries,
                  Ints bags, ffi::RemainingArgs rest, ffi::Result<ffi::Buffer<ffi::U8>> workspace,
                  ffi::RemainingRets results) {
  return Guarded([&] {
    const Table table = ParseTable(format, clock, List(results));
    const Batch batch = ParseBatch(rows, offsets, weights, scales);
    Require(hyper.size_bytes() == sizeof(Hyper) && Count(seed) == 1, "wrong hyperparameters");
    const Optimizer optimizer{static_cast<Rule>(rule),
                              reinterpret_cast<const Hyper*>(hyper.typed_data()),
                              seed.typed_data()};
    const int slots = SlotsNeeded(optimizer.rule);
    const bool is_rowwise = optimizer.rule == Rule::kRowwiseAdagrad;
    Require(slots >= 0 && is_rowwise == (table.row_slot != nullptr) &&
                (is_rowwise || slots == 0 || table.slots[slots - 1]),
            "the rule and its slots disagree");
    Require(Count(keys) == batch.size && Count(entries) == batch.size &&
                (!batch.offsets || Count(bags) == batch.size),
            "each id needs a key and a bag");
    Require(
        Count(*workspace) >= WorkspaceBytes(batch.size, table.dim, idle_rows ? table.rows : 0) &&
            reinterpret_cast<uintptr_t>(workspace->typed_data()) % 16 == 0,
        "the workspace is too small or is not aligned");
    return LaunchUpdate(stream, table, batch,
                        ParseSegments(segments, batch, table, List(rest, results.size())),
                        {keys.typed_data(), entries.typed_data(), bags.typed_data()}, optimizer,
                        idle_rows, workspace->typed_data());
  });
}

auto BindSegments() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Attr<SegmentNumbers>("segments");
}

// Also binds the format, the fence, the clock and the batch's four arrays.
auto BindBatch() {
  return BindSegments()
      .Attr<int32_t>("format")
      .Arg<Ints>()
      .Arg<Floats>()
      .Arg<Ints>()
      .Arg<Ints>()
      .Arg<Floats>()
      .Arg<Floats>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_cuda_lookup, Lookup,
                              BindBatch()
                                  .Attr<float>("lower")
                                  .Attr<float>("upper")
                                  .Attr<float>("spacing")
                                  .RemainingArgs()
                                  .Ret<Ints>()
                                  .RemainingRets(),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_cuda_keys, Keys,
                              BindSegments().Arg<Ints>().Arg<Ints>().Ret<Words>().Ret<Ints>(),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_cuda_update, Update,
                              BindBatch()
                                  .Attr<int32_t>("rule")
                                  .Attr<bool>("idle_rows")
                                  .Arg<Floats>()
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::U8>>()
                                  .RemainingRets(),
                              {ffi::Traits::kCmdBufferCompatible});

extern "C" int64_t oarlock_workspace_bytes(int64_t entries, int64_t dim, int64_t idle_rows) {
  return WorkspaceBytes(entries, dim, idle_rows);
}

// Returns why this library's CUDA runtime can use no card, or null if it can.
extern "C" const char* oarlock_driver_error() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// These two give 1000 * major + 10 * minor. Without a driver, its version is 0.
extern "C" int oarlock_runtime_version() { return CUDART_VERSION; }

extern "C" int oarlock_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

extern "C" const char* oarlock_jaxlib() { return OARLOCK_JAXLIB; }

#pragma GCC visibility pop

}  // namespace oarlock::cuda
