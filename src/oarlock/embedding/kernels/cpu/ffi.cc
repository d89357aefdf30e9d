// The entry points that XLA calls, and at the end those that Python calls. Shapes and offsets are
// checked here, and ids in the kernels.

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "dots.h"
#include "keys.h"
#include "lookup.h"
#include "pack.h"
#include "pages.h"
#include "parallel.h"
#include "route.h"
#include "update.h"
#include "xla/ffi/api/ffi.h"

namespace oarlock {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

// Fails the call with `message` unless a condition holds. Guarded turns that into an XLA error.
void Require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Runs `body`, and returns any exception as an error, because none may cross into XLA.
template <class Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Oarlock's kernel ran out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

template <class Buffer>
int64_t Count(const Buffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

// Returns the data of a buffer, after checking that it holds exactly `count` floats.
float* FloatData(const ffi::AnyBuffer& buffer, int64_t count) {
  Require(buffer.element_type() == ffi::F32 && Count(buffer) == count,
          "a buffer has the wrong type or size");
  return static_cast<float*>(buffer.untyped_data());
}

std::vector<ffi::AnyBuffer> Buffers(const ffi::RemainingArgs& args, size_t first = 0) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = first; i < args.size(); ++i) buffers.push_back(*args.get<ffi::AnyBuffer>(i));
  return buffers;
}

std::vector<ffi::AnyBuffer> Buffers(const ffi::RemainingRets& results) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  return buffers;
}

// `stored` is the weights, then the slots, then the stamps if there is a clock.
Table ParseTable(int32_t format, const Floats& clock, std::vector<ffi::AnyBuffer> stored) {
  Require(format >= 0 && format <= 2, "unknown format");
  Require(!stored.empty() && stored[0].dimensions().size() == 2, "a table must be a matrix");
  Require(stored[0].element_type() == (format ? ffi::U16 : ffi::F32), "wrong table type");
  Table table{static_cast<Format>(format), stored[0].dimensions()[0], stored[0].dimensions()[1],
              stored[0].untyped_data(), {}};
  if (Count(clock)) {
    Require(Count(clock) == 2 && stored.size() > 1, "a clock needs two parts and stamps");
    std::copy_n(clock.typed_data(), 2, table.clock);
    table.stamps = FloatData(stored.back(), 2 * table.rows);
    stored.pop_back();
  }
  Require(stored.size() <= 1 + Table::kMaxSlots, "too many slots");
  for (size_t i = 1; i < stored.size(); ++i) {
    const int64_t width = stored[i].dimensions().size() == 1 ? 1 : table.dim;
    table.slots[table.slot_count++] = {FloatData(stored[i], table.rows * width), width};
  }
  return table;
}

// An empty array stands for an absent one. `segments` has four numbers for each of `vectors`.
Batch ParseBatch(const Table& table, const Ints& rows, const Ints& offsets, const Floats& weights,
                 const Floats& scales, ffi::Span<const int64_t> segments,
                 const std::vector<ffi::AnyBuffer>& vectors) {
  const auto or_null = [](const auto& b) { return Count(b) ? b.typed_data() : nullptr; };
  Batch batch{rows.typed_data(), Count(rows), or_null(offsets), or_null(weights), or_null(scales),
              {}};
  const int64_t bags = batch.offsets ? Count(offsets) - 1 : batch.size;
  Require(batch.size < int64_t{1} << 31, "too many ids in one batch");
  Require(!batch.weights || Count(weights) == batch.size, "one weight is needed for each id");
  Require(!batch.scales || Count(scales) >= bags, "one scale is needed for each bag");
  Require(!batch.offsets || (batch.offsets[0] >= 0 && batch.offsets[bags] <= batch.size &&
                             std::is_sorted(batch.offsets, batch.offsets + bags + 1)),
          "bag offsets are out of order or out of range; make ids with Embedding.prepare");
  Require(segments.size() == 4 * vectors.size(), "one buffer is needed for each segment");
  int64_t next_bag = 0;
  for (size_t i = 0; i < vectors.size(); ++i) {
    Segment s{segments[4 * i], segments[4 * i + 1], segments[4 * i + 2], segments[4 * i + 3], {}};
    Require(s.first_bag >= next_bag && s.bags >= 0 && s.bags <= bags - s.first_bag &&
                s.first_row >= 0 && s.rows >= 0 && s.rows <= table.rows - s.first_row,
            "a segment lies outside the batch or the table");
    next_bag = s.first_bag + s.bags;
    s.vectors = FloatData(vectors[i], s.bags * table.dim);
    batch.segments.push_back(s);
  }
  return batch;
}

// Returns how many threads some rows are worth. Waking another thread costs more
// than a few thousand rows do.
int64_t ThreadsFor(ffi::ThreadPool& pool, int64_t rows, int64_t dim) {
  return std::max<int64_t>(1, std::min(pool.num_threads(), rows * (dim + 16) / 65536));
}

// Runs all tasks of a job, with vectors of at most `lanes` floats. A job has TaskCount() and
// Run<kLanes>(task), and its tasks are independent.
template <class Job>
void RunJob(ffi::ThreadPool& pool, int64_t threads, int32_t lanes, const Job& job) {
  lanes = std::min(lanes, SupportedLanes());
  const auto body = [&](int64_t task) { RunVectorised(lanes, job, task); };
  if (!ParallelFor(pool, threads, job.TaskCount(), body)) throw std::bad_alloc();
}

// The fence operand only orders this call after others. The fence that it returns is zero too.
ffi::Error Lookup(ffi::ThreadPool pool, int32_t lanes, int32_t format,
                  ffi::Span<const int64_t> segments, Ints /*fence*/, Floats clock, Ints rows,
                  Ints offsets, Floats weights, Floats scales, Floats quantization,
                  ffi::RemainingArgs stored, ffi::Result<Ints> fence, ffi::RemainingRets vectors) {
  return Guarded([&] {
    const Table table = ParseTable(format, clock, Buffers(stored));
    const std::vector<ffi::AnyBuffer> results = Buffers(vectors);
    const Batch batch = ParseBatch(table, rows, offsets, weights, scales, segments, results);
    AdviseHugePages(results);
    Require(Count(quantization) == 3, "quantization needs three numbers");
    const float* q = quantization.typed_data();
    std::fill_n(fence->typed_data(), Count(*fence), 0);
    RunJob(pool, ThreadsFor(pool, batch.size, table.dim), lanes,
           LookupJob(table, batch, {q[0], q[1], q[2]}));
  });
}

// Updates the stack in place. `rest` starts with its arrays, which `results` alias, and ends with
// a gradient for each segment.
ffi::Error Update(ffi::ThreadPool pool, int32_t lanes, int32_t format,
                  ffi::Span<const int64_t> segments, int32_t rule, bool idle_rows, Ints /*fence*/,
                  Floats clock, Ints rows, Ints offsets, Floats weights, Floats scales,
                  Floats hyper, ffi::Buffer<ffi::U32> seed, ffi::RemainingArgs rest,
                  ffi::RemainingRets results) {
  return Guarded([&] {
    RowUpdate update{ParseTable(format, clock, Buffers(results)), static_cast<Rule>(rule), {}, 0};
    const Table& table = update.table;
    const Batch batch =
        ParseBatch(table, rows, offsets, weights, scales, segments, Buffers(rest, results.size()));
    const int slots = SlotsNeeded(update.rule);
    Require(slots >= 0 && table.slot_count >= slots, "the rule and its slots disagree");
    for (int s = 0; s < table.slot_count; ++s) {
      Require(table.slots[s].width == (update.rule == Rule::kRowwiseAdagrad ? 1 : table.dim),
              "a slot has the wrong width");
    }
    Require(hyper.size_bytes() <= sizeof(Hyper) && Count(seed) == 1, "wrong hyper-parameters");
    std::memcpy(&update.hyper, hyper.typed_data(), hyper.size_bytes());
    update.seed = *seed.typed_data();

    std::vector<uint8_t> touched(idle_rows ? table.rows : 0);
    const int64_t threads = ThreadsFor(pool, batch.size, table.dim);
    const UpdateJob job(update, batch, threads, idle_rows ? touched.data() : nullptr);
    Require(!job.TablesOverlap(), "tables overlap");
    RunJob(pool, threads, lanes, job);
    if (idle_rows) {
      RunJob(pool, ThreadsFor(pool, table.rows, table.dim), lanes,
             IdleRowsJob{update, touched.data()});
    }
  });
}

// Makes an array of one repeated 32-bit pattern. Rows are read at random, so huge pages save a
// TLB miss on nearly every one.
ffi::Error Fill(ffi::ThreadPool pool, ffi::Buffer<ffi::U32> pattern,
                ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    constexpr int64_t kPage = kHugePage;
    char* data = static_cast<char*>(result->untyped_data());
    const auto size = static_cast<int64_t>(result->size_bytes());
    AdviseHugePages({*result});
    Require(Count(pattern) == 1, "the pattern must be a scalar");
    const uint32_t word = *pattern.typed_data();
    ParallelFor(pool, pool.num_threads(), (size + kPage - 1) / kPage, [&](int64_t task) {
      char* start = data + task * kPage;
      const int64_t bytes = std::min(kPage, size - task * kPage);
      std::fill_n(reinterpret_cast<uint32_t*>(start), bytes / 4, word);
      std::memcpy(start + bytes / 4 * 4, &word, bytes % 4);
    });
  });
}

// `arrays` starts with the tags, the keys and the scores.
Slots ParseSlots(const ffi::AnyBuffer* arrays, int64_t slots) {
  Require(arrays[0].element_type() == ffi::U8 && Count(arrays[0]) == slots &&
              arrays[1].element_type() == ffi::U32 && Count(arrays[1]) == 2 * slots &&
              arrays[2].element_type() == ffi::U32 && Count(arrays[2]) == slots,
          "an array of the key map has the wrong type or size");
  return {static_cast<uint8_t*>(arrays[0].untyped_data()),
          static_cast<uint32_t*>(arrays[1].untyped_data()),
          static_cast<uint32_t*>(arrays[2].untyped_data())};
}

KeyBatch ParseKeys(const Ints& directory, const Ints& keys, const Ints& rows, int64_t slots) {
  const KeyBatch batch{reinterpret_cast<const KeyEntry*>(keys.typed_data()), Count(rows),
                       reinterpret_cast<const TableBuckets*>(directory.typed_data()),
                       static_cast<int64_t>(directory.size_bytes() / sizeof(TableBuckets))};
  Require(Count(keys) == 4 * batch.size, "one row is needed for each key");
  int64_t next_slot = 0;
  for (const TableBuckets* t = batch.tables; t < batch.tables + batch.table_count; ++t) {
    Require(t->first_row >= 0 && t->shared_row > t->first_row && t->BucketsHere() > 0 &&
                t->buckets > 0 && t->capacity >= t->buckets && t->Width(0) <= kBucketSlots &&
                t->FirstSlot(0) >= next_slot && t->FirstSlot(t->BucketsHere()) <= slots,
            "a table lies outside the key map");
    next_slot = t->FirstSlot(t->BucketsHere());
  }
  return batch;
}

ffi::Error FindKeys(ffi::ThreadPool pool, int32_t lanes, Ints directory, Ints keys,
                    ffi::RemainingArgs resident, ffi::Result<Ints> rows) {
  return Guarded([&] {
    const std::vector<ffi::AnyBuffer> arrays = Buffers(resident);
    Require(arrays.size() == 3, "slots have three arrays");
    const int64_t slots = Count(arrays[0]);
    const KeyBatch batch = ParseKeys(directory, keys, *rows, slots);
    RunJob(pool, ThreadsFor(pool, batch.size, 0), lanes,
           FindJob{batch, ParseSlots(arrays.data(), slots), rows->typed_data()});
  });
}

// Changes the map in place. `results` alias its arrays, which are the remaining operands.
ffi::Error AdmitKeys(ffi::ThreadPool pool, int32_t lanes, Ints directory, Ints keys, Ints found,
                     Ints step, Ints /*fence*/, ffi::RemainingArgs /*map*/, ffi::Result<Ints> rows,
                     ffi::Result<Ints> new_rows, ffi::Result<Ints> new_ids,
                     ffi::Result<Ints> events, ffi::RemainingRets results) {
  return Guarded([&] {
    const std::vector<ffi::AnyBuffer> arrays = Buffers(results);
    Require(arrays.size() == 7, "a key map has seven arrays");
    const int64_t slots = Count(arrays[0]);
    const KeyBatch batch = ParseKeys(directory, keys, found, slots);
    Require(arrays[6].element_type() == ffi::U32 && Count(arrays[6]) * kBucketSlots == 2 * slots,
            "each bucket needs two counters");
    Require(Count(step) == 1 && Count(*rows) == batch.size && Count(*new_rows) == batch.size &&
                Count(*new_ids) == batch.size &&
                events->size_bytes() == batch.table_count * sizeof(KeyEvents),
            "a result has the wrong size");
    const AdmitJob::Map map{ParseSlots(&arrays[0], slots), ParseSlots(&arrays[3], slots),
                            static_cast<uint32_t*>(arrays[6].untyped_data())};
    std::copy_n(found.typed_data(), batch.size, rows->typed_data());
    const int64_t threads = ThreadsFor(pool, batch.size, 0);
    const AdmitJob job(batch, map, found.typed_data(), rows->typed_data(), *step.typed_data(),
                       threads);
    RunJob(pool, threads, lanes, job);
    job.Finish(new_rows->typed_data(), new_ids->typed_data(),
               reinterpret_cast<KeyEvents*>(events->typed_data()));
  });
}

// Writes rows in place. `rest` has the arrays that `results` alias, and then the values for each.
ffi::Error WriteRows(ffi::ThreadPool pool, Ints /*fence*/, Ints rows, ffi::RemainingArgs rest,
                     ffi::RemainingRets results) {
  return Guarded([&] {
    const std::vector<ffi::AnyBuffer> arrays = Buffers(results);
    const std::vector<ffi::AnyBuffer> values = Buffers(rest, results.size());
    Require(values.size() == arrays.size(), "each array needs values");
    WriteJob job{rows.typed_data(), Count(rows), {}};
    for (size_t i = 0; i < arrays.size(); ++i) {
      Require(Count(arrays[i]) > 0 && arrays[i].dimensions().size() > 0, "an array has no rows");
      const int64_t limit = arrays[i].dimensions()[0];
      const int64_t bytes = arrays[i].size_bytes() / limit;
      const auto given = static_cast<int64_t>(values[i].size_bytes());
      Require(given == bytes || given == bytes * job.count, "values have the wrong size");
      job.arrays.push_back({static_cast<char*>(arrays[i].untyped_data()),
                            static_cast<const char*>(values[i].untyped_data()), limit, bytes,
                            given == bytes ? 0 : bytes});
    }
    RunJob(pool, pool.num_threads(), /*lanes=*/4, job);
  });
}

// Lists the fields of all buffers, each of which is [examples, fields, dim].
std::vector<Field> ParseFields(const std::vector<ffi::AnyBuffer>& buffers, int64_t examples,
                               int64_t dim) {
  std::vector<Field> fields;
  for (const ffi::AnyBuffer& buffer : buffers) {
    Require(buffer.dimensions().size() == 3, "vectors must have three axes");
    const int64_t count = buffer.dimensions()[1];
    float* data = FloatData(buffer, examples * count * dim);
    for (int64_t i = 0; i < count; ++i) fields.push_back({data + i * dim, count * dim});
  }
  return fields;
}

// Without `results` it writes `dots`. With them, it reads `dots` as the gradient of the products.
ffi::Error RunDots(ffi::ThreadPool& pool, int32_t lanes, const Floats& dots,
                   const ffi::RemainingArgs& vectors, const std::vector<ffi::AnyBuffer>& results) {
  return Guarded([&] {
    const std::vector<ffi::AnyBuffer> buffers = Buffers(vectors);
    Require(!buffers.empty() && buffers[0].dimensions().size() == 3, "there are no vectors");
    const int64_t examples = buffers[0].dimensions()[0], dim = buffers[0].dimensions()[2];
    const std::vector<Field> fields = ParseFields(buffers, examples, dim);
    const std::vector<Field> gradients = ParseFields(results, examples, dim);
    const auto n = static_cast<int64_t>(fields.size());
    Require(Count(dots) == examples * (n * (n - 1) / 2), "one number is needed for each pair");
    Require(results.empty() || gradients.size() == fields.size(), "each field needs a gradient");
    AdviseHugePages(results);
    RunJob(pool, ThreadsFor(pool, examples * n, dim), lanes,
           DotsJob(fields, gradients, dots.typed_data(), examples, dim));
  });
}

ffi::Error Dots(ffi::ThreadPool pool, int32_t lanes, ffi::RemainingArgs vectors,
                ffi::Result<Floats> dots) {
  return RunDots(pool, lanes, *dots, vectors, {});
}

ffi::Error DotsGradient(ffi::ThreadPool pool, int32_t lanes, Floats given,
                        ffi::RemainingArgs vectors, ffi::RemainingRets gradients) {
  if (gradients.empty()) return ffi::Error::InvalidArgument("each field needs a gradient");
  return RunDots(pool, lanes, given, vectors, Buffers(gradients));
}

auto BindLanes() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int32_t>("lanes"); }

auto BindStack() {
  return BindLanes().Attr<int32_t>("format").Attr<ffi::Span<const int64_t>>("segments");
}

// Binds the fence, the clock, the batch's four arrays, and one array of parameters: the
// quantization of a lookup, or the hyperparameters of an update.
template <class Binding>
auto BindBatch(Binding binding) {
  return std::move(binding)
      .template Arg<Ints>()
      .template Arg<Floats>()
      .template Arg<Ints>()
      .template Arg<Ints>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Arg<Floats>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_lookup, Lookup,
                              BindBatch(BindStack()).RemainingArgs().Ret<Ints>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_update, Update,
                              BindBatch(BindStack().Attr<int32_t>("rule").Attr<bool>("idle_rows"))
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    oarlock_fill, Fill,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::Buffer<ffi::U32>>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_find_keys, FindKeys,
                              BindLanes().Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Ints>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_admit_keys, AdmitKeys,
                              BindLanes()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .RemainingArgs()
                                  .Ret<Ints>()
                                  .Ret<Ints>()
                                  .Ret<Ints>()
                                  .Ret<Ints>()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_write_rows, WriteRows,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_dots, Dots, BindLanes().RemainingArgs().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(oarlock_dots_gradient, DotsGradient,
                              BindLanes().Arg<Floats>().RemainingArgs().RemainingRets());

extern "C" int oarlock_lanes() { return SupportedLanes(); }
extern "C" const char* oarlock_jaxlib() { return OARLOCK_JAXLIB; }

// Returns false if the batch is bad, or if memory ran out.
extern "C" bool oarlock_pack(const StackSpec* stacks, int64_t stack_count, const FeatureSpec* specs,
                             const FeatureArrays* arrays, int32_t* buffer, int64_t lanes) {
  try {
    const int usable_lanes = std::min(static_cast<int>(lanes), SupportedLanes());
    return PackBatch(stacks, stack_count, specs, arrays, buffer, usable_lanes);
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Returns false if memory ran out.
extern "C" bool oarlock_route(const RoutedTable* tables, int64_t table_count, int64_t stack_rows,
                              int64_t shards, int64_t size, int32_t* rows, int32_t* distinct_rows,
                              int32_t* shard_offsets) {
  try {
    Route({tables, table_count, stack_rows, shards}, rows, size, distinct_rows, shard_offsets);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

#pragma GCC visibility pop

}  // namespace oarlock
