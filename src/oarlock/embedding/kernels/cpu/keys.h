// Finds and admits keys. ../keys.py describes the arrays and states the rules.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "numerics.h"
#include "simd.h"
#include "sort.h"

namespace oarlock {

constexpr int64_t kBucketSlots = 128;
constexpr uint32_t kStepBits = 20, kStepMask = (1u << kStepBits) - 1;
constexpr uint32_t kMaxCount = ~0u >> kStepBits;
constexpr uint32_t kPressurePerSlot = 4;

struct KeyEntry {
  uint32_t low, high;
  int32_t table;
  uint32_t sightings;

  uint64_t Key() const { return uint64_t{high} << 32 | low; }
  uint32_t Hash() const { return Mix(low ^ Mix(high + 0x9e3779b9u)); }
};

inline uint8_t TagOf(uint32_t hash) { return static_cast<uint8_t>(std::max(hash >> 24, 1u)); }

struct TableBuckets {
  int32_t first_row, shared_row, first_bucket, skipped_buckets, buckets, capacity, min_count, salt;

  uint32_t BucketsHere() const { return (shared_row - first_row) / kBucketSlots; }
  // It is at least BucketsHere() for a key of another device.
  uint32_t LocalBucket(uint32_t hash) const {
    return hash % static_cast<uint32_t>(buckets) - static_cast<uint32_t>(skipped_buckets);
  }
  int64_t FirstSlot(uint32_t local) const { return (int64_t{first_bucket} + local) * kBucketSlots; }
  int Width(uint32_t local) const {
    return capacity / buckets + (int64_t{local} + skipped_buckets < capacity % buckets);
  }
};

// A bit for each slot of a bucket.
struct SlotSet {
  uint64_t low, high;

  bool IsEmpty() const { return !(low | high); }
  // Of an empty set it is the last slot. Neither method branches, as the half is unpredictable.
  int First() const {
    const uint64_t in_high = low == 0;
    return __builtin_ctzll(low | (-in_high & (high | uint64_t{1} << 63))) + 64 * in_high;
  }
  SlotSet Rest() const { return {low & (low - 1), high & (high - (low == 0))}; }
};

inline SlotSet WithTag(const uint8_t* tags, uint8_t tag) {
  uint64_t halves[2] = {};
#if defined(__SSE2__)
  const __m128i wanted = _mm_set1_epi8(static_cast<char>(tag));
#pragma GCC unroll 8
  for (int i = 0; i < kBucketSlots; i += 16) {
    const __m128i some = _mm_loadu_si128(reinterpret_cast<const __m128i*>(tags + i));
    const auto bits = static_cast<uint64_t>(_mm_movemask_epi8(_mm_cmpeq_epi8(some, wanted)));
    halves[i / 64] |= bits << i % 64;
  }
#else
  for (int i = 0; i < kBucketSlots; ++i) halves[i / 64] |= uint64_t{tags[i] == tag} << i % 64;
#endif
  return {halves[0], halves[1]};
}

struct Slots {
  uint8_t* tags;
  uint32_t *keys, *scores;

  uint64_t Key(int64_t slot) const { return uint64_t{keys[2 * slot + 1]} << 32 | keys[2 * slot]; }

  // Returns which of the candidates in the bucket that starts at `first` has the key, or -1.
  int Search(int64_t first, SlotSet candidates, uint64_t key) const {
    for (; !candidates.IsEmpty(); candidates = candidates.Rest()) {
      if (Key(first + candidates.First()) == key) return candidates.First();
    }
    return -1;
  }

  void Write(int64_t slot, uint8_t tag, uint64_t key, uint32_t score) const {
    tags[slot] = tag;
    keys[2 * slot] = static_cast<uint32_t>(key);
    keys[2 * slot + 1] = static_cast<uint32_t>(key >> 32);
    scores[slot] = score;
  }
};

// A key batch, and the directory of the tables that it names.
struct KeyBatch {
  const KeyEntry* entries;
  int64_t size;
  const TableBuckets* tables;
  int64_t table_count;

  bool HasTable(int32_t table) const { return static_cast<uint32_t>(table) < table_count; }
  // Returns the end of the run of entries that have the table of the one at `first`.
  int64_t RunEnd(int64_t first, int64_t end) const {
    const int32_t table = entries[first].table;
    while (++first < end && entries[first].table == table) continue;
    return first;
  }
};

// Finds each key's row. A search reads its bucket's tags and then one key, and each of those is
// likely to miss the cache. So a block of keys goes through each stage together.
struct FindJob {
  static constexpr int64_t kTaskSize = 4096, kBlock = 256, kLookAhead = 24;

  KeyBatch batch;
  Slots resident;
  int32_t* rows;

  int64_t TaskCount() const { return (batch.size + kTaskSize - 1) / kTaskSize; }

  template <int kLanes>
  void Run(int64_t task) const {
    const int64_t end = std::min(batch.size, (task + 1) * kTaskSize);
    for (int64_t first = task * kTaskSize, last; first < end; first = last) {
      last = batch.RunEnd(first, std::min(end, first + kBlock));
      const int32_t table = batch.entries[first].table;
      if (batch.HasTable(table)) {
        FindBlock(batch.tables[table], batch.entries + first, last - first, rows + first);
      } else {
        std::fill(rows + first, rows + last, -1);
      }
    }
  }

  void FindBlock(const TableBuckets table, const KeyEntry* entries, int64_t count,
                 int32_t* out) const {
    const Slots slots = resident;
    const uint32_t here = table.BucketsHere();
    uint32_t hashes[kBlock], buckets[kBlock];
    SlotSet candidates[kBlock];
    OARLOCK_SIMD
    for (int64_t i = 0; i < count; ++i) hashes[i] = entries[i].Hash();
    const auto first_slot = [&](int64_t i) {
      return table.FirstSlot(std::min(buckets[i], here - 1));
    };
    for (int64_t ahead = 0, i = -kLookAhead; i < count; ++ahead, ++i) {
      if (ahead < count) {
        buckets[ahead] = table.LocalBucket(hashes[ahead]);
        __builtin_prefetch(slots.tags + first_slot(ahead));
        __builtin_prefetch(slots.tags + first_slot(ahead) + 64);
      }
      if (i < 0) continue;
      const int64_t first = first_slot(i);
      candidates[i] = WithTag(slots.tags + first, TagOf(hashes[i]));
      // In a well-filled bucket, a third of the searches have a second candidate. One that is
      // absent is replaced by an address in the cache, which costs less than a branch would.
      for (const SlotSet left : {candidates[i], candidates[i].Rest()}) {
        const uint32_t* const choices[] = {slots.keys + 2 * (first + left.First()), hashes};
        __builtin_prefetch(choices[left.IsEmpty()]);
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      const int slot = slots.Search(first_slot(i), candidates[i], entries[i].Key());
      const int64_t own = table.first_row + buckets[i] * kBucketSlots + slot;
      const int64_t row = slot < 0 ? table.shared_row : own;
      out[i] = buckets[i] < here ? static_cast<int32_t>(row) : -1;
    }
  }
};

struct KeyEvents {
  uint32_t sightings, misses, admissions, evictions, overflows;
};

// Applies a step's sightings. Each task owns a range of one table's buckets, and needs no locks.
class AdmitJob {
 public:
  struct Map {
    Slots resident, waiting;
    uint32_t* counters;  // for each bucket, the keys that have joined its list, and its pressure
  };

  // `found` is from FindJob, and `rows` starts as a copy of it.
  AdmitJob(const KeyBatch& batch, const Map& map, const int32_t* found, int32_t* rows,
           uint32_t step, int64_t threads)
      : batch_(batch), map_(map), found_(found), rows_(rows), now_(step & kStepMask) {
    runs_.resize(batch.table_count);
    std::vector<int64_t> sizes(batch.table_count);
    for (int64_t first = 0, last; first < batch.size; first = last) {
      last = batch.RunEnd(first, batch.size);
      const int32_t table = batch.entries[first].table;
      if (!batch.HasTable(table)) continue;
      runs_[table].push_back({first, last});
      sizes[table] += last - first;
    }
    // A table is shared out only when it would keep other threads waiting, because each of its
    // tasks has to scan all of its keys.
    const int64_t target = std::max<int64_t>(1024, batch.size / threads);
    for (int32_t table = 0; table < batch.table_count; ++table) {
      const int64_t parts = std::min(threads, (sizes[table] + target - 1) / target);
      const int64_t here = batch.tables[table].BucketsHere();
      for (int64_t part = 0; part < parts; ++part) {
        tasks_.push_back({table, sizes[table], static_cast<uint32_t>(here * part / parts),
                          static_cast<uint32_t>(here * (part + 1) / parts), {}, {}});
      }
    }
  }

  int64_t TaskCount() const { return static_cast<int64_t>(tasks_.size()); }

  template <int kLanes>
  void Run(int64_t index) const {
    Task& task = tasks_[index];
    const TableBuckets table = batch_.tables[task.table];
    Scratch& scratch = ThreadScratch();
    const int64_t count = CountHits(table, task, AtLeast(scratch.terms, task.size + 1));
    SortTerms(scratch.terms, scratch.spare, count, table.BucketsHere());
    Term* misses = scratch.terms.data();
    for (int64_t first = 0, last = 0, ahead = 0; first < count; first = last) {
      while (last < count && misses[last].id == misses[first].id) ++last;
      for (; ahead < std::min(count, last + kLookAhead); ++ahead) {
        // What PrefetchBucket asks for depends on the tags and the counters, so those go first.
        const int64_t further = table.FirstSlot(misses[std::min(ahead + kLookAhead, count - 1)].id);
        Prefetch(map_.resident.tags + further, kBucketSlots);
        __builtin_prefetch(map_.counters + 2 * (further / kBucketSlots));
        PrefetchBucket(table, misses[ahead]);
      }
      Rank(table, misses + first, misses + last, scratch.newcomers);
      Admit(table, misses[first].id, scratch.newcomers, task);
    }
  }

  // Writes what all tasks have found. Both lists have room for every entry.
  void Finish(int32_t* new_rows, int32_t* new_ids, KeyEvents* events) const {
    std::fill_n(events, batch_.table_count, KeyEvents{});
    int64_t count = 0;
    for (const Task& task : tasks_) {
      for (const auto& [row, id] : task.admitted) {
        new_rows[count] = row;
        new_ids[count++] = id;
      }
      KeyEvents& total = events[task.table];
      total.sightings += task.events.sightings;
      total.misses += task.events.misses;
      total.admissions += static_cast<uint32_t>(task.admitted.size());
      total.evictions += task.events.evictions;
      total.overflows += task.events.overflows;
    }
    std::fill(new_rows + count, new_rows + batch_.size, -1);
    std::fill(new_ids + count, new_ids + batch_.size, -1);
  }

 private:
  static constexpr int64_t kLookAhead = 12, kHitLookAhead = 32;
  static constexpr uint32_t kKept = ~0u;

  struct Task {
    int32_t table;
    int64_t size;
    uint32_t first_bucket, end_bucket;
    KeyEvents events;
    std::vector<std::array<int32_t, 2>> admitted;  // each new row, and the id to draw it with
  };

  // A distinct key that has no slot.
  struct Newcomer {
    uint64_t key;
    const Term *begin, *end;  // its entries
    uint32_t sightings, count;
    int place;  // on the waiting list, or -1
    uint32_t hash;
    bool is_admitted;
  };

  struct Scratch {
    std::vector<Term> terms, spare;
    std::vector<Newcomer> newcomers;
  };

  // The buffers are kept between steps, because fresh ones would cost page faults every time.
  __attribute__((noinline)) static Scratch& ThreadScratch() {
    thread_local Scratch scratch;
    return scratch;
  }

  // Counts the sightings of the task's keys that have a slot. Makes a term of the bucket and the
  // entry for each of its others, and returns their number.
  int64_t CountHits(const TableBuckets& table, Task& task, Term* misses) const {
    const KeyEntry* entries = batch_.entries;
    const int32_t* found = found_;
    uint32_t* const scores = map_.resident.scores + table.FirstSlot(task.first_bucket);
    const uint32_t first_row = table.first_row + task.first_bucket * kBucketSlots;
    const uint32_t slots = (task.end_bucket - task.first_bucket) * kBucketSlots;
    const uint32_t now = now_;
    uint32_t sightings = 0;
    int64_t count = 0;
    // Hits and misses alternate unpredictably, so a miss writes here instead of branching.
    uint32_t unused[16] = {};
    const auto score_of = [&](int64_t i) {
      const uint32_t slot = static_cast<uint32_t>(found[i]) - first_row;
      uint32_t* const choices[] = {unused + i % 16, scores + std::min(slot, slots)};
      return choices[slot < slots];
    };
    for (const auto& [first, last] : runs_[task.table]) {
      for (int64_t i = first; i < last; ++i) {
        __builtin_prefetch(score_of(std::min(i + kHitLookAhead, last - 1)));
        uint32_t* score = score_of(i);
        const uint32_t seen = entries[i].sightings;
        *score = std::min((*score >> kStepBits) + seen, kMaxCount) << kStepBits | now;
        sightings += seen * (static_cast<uint32_t>(found[i]) - first_row < slots);
        misses[count].source = static_cast<uint32_t>(i);
        count += found[i] == table.shared_row;
      }
    }
    int64_t own = 0;
    for (int64_t i = 0; i < count; ++i) {
      const KeyEntry& entry = entries[misses[i].source];
      const uint32_t bucket = table.LocalBucket(entry.Hash());
      const bool is_own = bucket - task.first_bucket < task.end_bucket - task.first_bucket;
      misses[own] = {bucket, misses[i].source};
      task.events.misses += entry.sightings * is_own;
      own += is_own;
    }
    task.events.sightings = sightings + task.events.misses;
    return own;
  }

  void PrefetchBucket(const TableBuckets& table, Term miss) const {
    const int64_t first = table.FirstSlot(miss.id);
    const uint32_t joined = map_.counters[2 * (first / kBucketSlots)];
    const SlotSet free = WithTag(map_.resident.tags + first, 0);
    if (free.First() < table.Width(miss.id) && !free.IsEmpty()) {
      __builtin_prefetch(map_.resident.keys + 2 * (first + free.First()));
      __builtin_prefetch(map_.resident.scores + first + free.First());
    } else {
      Prefetch(map_.resident.scores + first, 4 * kBucketSlots);
    }
    if (!joined) return;
    Prefetch(map_.waiting.tags + first, kBucketSlots);
    __builtin_prefetch(map_.waiting.keys + 2 * (first + joined % kBucketSlots));
    __builtin_prefetch(map_.waiting.scores + first + joined % kBucketSlots);
  }

  // Lists the distinct keys among one bucket's misses, the highest count first.
  void Rank(const TableBuckets& table, Term* begin, Term* end,
            std::vector<Newcomer>& ranked) const {
    const KeyEntry* entries = batch_.entries;
    const int64_t first = table.FirstSlot(begin->id);
    const bool has_list = map_.counters[2 * (first / kBucketSlots)] != 0;
    const auto key_of = [&](Term term) { return entries[term.source].Key(); };
    const auto by_key = [&](Term a, Term b) { return key_of(a) < key_of(b); };
    if (end - begin > 1) std::sort(begin, end, by_key);
    ranked.clear();
    while (begin < end) {
      Newcomer key{key_of(*begin), begin, begin, 0, 0, -1, entries[begin->source].Hash(), false};
      for (; begin < end && key_of(*begin) == key.key; ++begin) {
        key.sightings += entries[begin->source].sightings;
      }
      key.end = begin;
      if (has_list) {
        const SlotSet candidates = WithTag(map_.waiting.tags + first, TagOf(key.hash));
        key.place = map_.waiting.Search(first, candidates, key.key);
      }
      const uint32_t earlier = key.place < 0 ? 0 : map_.waiting.scores[first + key.place];
      key.count = std::min(earlier + key.sightings, kMaxCount);
      if (key.sightings) ranked.push_back(key);
    }
    if (ranked.size() < 2) return;
    std::sort(ranked.begin(), ranked.end(), [](const Newcomer& a, const Newcomer& b) {
      return a.count != b.count ? a.count > b.count : a.key < b.key;
    });
  }

  // Returns the slot that a key with this count may take from another, or -1.
  int Victim(int64_t first, int width, uint32_t count) const {
    const uint32_t* scores = map_.resident.scores + first;
    const uint32_t now = now_;
    uint32_t priorities[kBucketSlots], lowest = kKept;
    for (int slot = 0; slot < kBucketSlots; ++slot) {
      const uint32_t age = (now - scores[slot]) & kStepMask;
      const uint32_t is_kept = (age == 0) | (slot >= width);
      priorities[slot] = ((scores[slot] | kStepMask) - age) | -is_kept;
      lowest = std::min(lowest, priorities[slot]);
    }
    if ((count << kStepBits | kStepMask) <= lowest) return -1;
    int victim = kBucketSlots;
    for (int slot = 0; slot < kBucketSlots; ++slot) {
      victim = std::min<int>(victim, slot + kBucketSlots * (priorities[slot] != lowest));
    }
    return victim;
  }

  void Admit(const TableBuckets& table, uint32_t bucket, std::vector<Newcomer>& ranked,
             Task& task) const {
    const int64_t first = table.FirstSlot(bucket);
    const int width = table.Width(bucket);
    uint32_t& joined = map_.counters[2 * (first / kBucketSlots)];
    uint32_t& pressure = map_.counters[2 * (first / kBucketSlots) + 1];
    const size_t admitted_before = task.admitted.size();
    SlotSet free = WithTag(map_.resident.tags + first, 0);
    bool can_evict = true;
    for (Newcomer& key : ranked) {
      int slot = -1;
      if (key.count >= static_cast<uint32_t>(table.min_count)) {
        if (!free.IsEmpty() && free.First() < width) {
          slot = free.First();
          free = free.Rest();
        } else {
          // Once one key has lost, so have all that rank below it.
          if (can_evict) slot = Victim(first, width, key.count);
          can_evict = slot >= 0;
          task.events.evictions += can_evict;
          task.events.overflows += key.sightings;
          pressure += key.count > 1 ? key.count : 0;
        }
      }
      key.is_admitted = slot >= 0;
      if (!key.is_admitted) {
        if (key.place >= 0) map_.waiting.scores[first + key.place] = key.count;
        continue;
      }
      map_.resident.Write(first + slot, TagOf(key.hash), key.key, key.count << kStepBits | now_);
      if (key.place >= 0) map_.waiting.Write(first + key.place, 0, 0, 0);
      const auto row = static_cast<int32_t>(table.first_row + bucket * kBucketSlots + slot);
      for (const Term* term = key.begin; term < key.end; ++term) rows_[term->source] = row;
      task.admitted.push_back({row, static_cast<int32_t>(key.hash) ^ table.salt});
    }
    if (task.admitted.size() > admitted_before + 1) {
      std::sort(task.admitted.begin() + admitted_before, task.admitted.end());
    }

    int room = kBucketSlots;
    for (const Newcomer& key : ranked) {
      if (key.is_admitted || key.place >= 0 || room-- <= 0) continue;
      map_.waiting.Write(first + joined++ % kBucketSlots, TagOf(key.hash), key.key, key.count);
    }
    if (pressure < kPressurePerSlot * width) return;
    pressure = 0;
    for (int64_t slot = first; slot < first + kBucketSlots; ++slot) {
      uint32_t& score = map_.resident.scores[slot];
      const uint32_t count = score >> kStepBits;
      score = std::max(count >> 1, std::min(count, 2u)) << kStepBits | (score & kStepMask);
    }
  }

  const KeyBatch batch_;
  const Map map_;
  const int32_t* found_;
  int32_t* rows_;
  uint32_t now_;
  std::vector<std::vector<std::array<int64_t, 2>>> runs_;  // by table, where its entries are
  mutable std::vector<Task> tasks_;
};

// Copies values into some rows of several arrays. A row outside its array is dropped.
struct WriteJob {
  static constexpr int64_t kTaskSize = 256, kLookAhead = 16;

  struct Array {
    char* data;
    const char* values;
    int64_t rows, row_bytes;
    int64_t stride;  // between the values of two rows, which is 0 if all get the same
  };

  const int32_t* rows;
  int64_t count;
  std::vector<Array> arrays;

  int64_t TaskCount() const { return (count + kTaskSize - 1) / kTaskSize; }

  template <int kLanes>
  void Run(int64_t task) const {
    const int64_t first = task * kTaskSize, end = std::min(count, first + kTaskSize);
    for (int64_t ahead = first, i = first - kLookAhead; i < end; ++ahead, ++i) {
      for (const Array& a : arrays) {
        const auto holds = [&](int64_t k) { return rows[k] >= 0 && rows[k] < a.rows; };
        if (ahead < end && holds(ahead)) Prefetch(a.data + rows[ahead] * a.row_bytes, a.row_bytes);
        if (i >= first && holds(i)) {
          std::memcpy(a.data + rows[i] * a.row_bytes, a.values + i * a.stride, a.row_bytes);
        }
      }
    }
  }
};

}  // namespace oarlock
