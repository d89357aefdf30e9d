// Groups a batch's entries by row, with a hash table and a counting sort.
#pragma once

#include <algorithm>
#include <vector>

#include "table.h"

namespace oarlock {

// The share of one table's rows that a single task owns.
struct Share {
  const std::vector<const Segment*>* segments;  // all of the table's
  int64_t entries;                              // in those segments
  uint32_t part, parts;
};

// After Build, group g is row `rows[g]`, and its gradient is the sum of the terms in
// [Begin(g), End(g)). Terms keep their batch order, so sums do not depend on the thread count.
class Groups {
 public:
  struct Term {
    const float* gradient;
    float weight;
    int32_t key;  // the row, and then the group
  };

  // What SumRows needs.
  struct Terms {
    const Term* terms;

    const float* Row(int64_t i) const { return terms[i].gradient; }
    const float* Ahead(int64_t i) const { return terms[i + kLookAhead].gradient; }
    float Weight(int64_t i) const { return terms[i].weight; }
  };

  void Build(const Batch& batch, const Share& share, int64_t dim) {
    const int64_t count = Collect(batch, share, dim);
    Number(count);
    Sort(count);
  }

  int64_t Size() const { return size_; }
  int32_t Row(int64_t group) const { return rows_[group]; }
  int64_t Begin(int64_t group) const { return group ? ends_[group - 1] : 0; }
  int64_t End(int64_t group) const { return ends_[group]; }
  Terms Sorted() const { return {sorted_.data()}; }

 private:
  static constexpr int64_t kLookAhead = 12;

  template <class T>
  static T* AtLeast(std::vector<T>& buffer, int64_t size) {
    if (static_cast<int64_t>(buffer.size()) < size) buffer.resize(size);
    return buffer.data();
  }

  int64_t Collect(const Batch& batch, const Share& share, int64_t dim) {
    const uint64_t part = share.part, parts = share.parts;
    int64_t count = 0;
    for (const Segment* pointer : *share.segments) {
      const Segment segment = *pointer;
      for (int64_t b = 0; b < segment.bags; ++b) {
        const int64_t bag = segment.first_bag + b;
        const int64_t begin = batch.Start(bag), end = batch.Start(bag + 1);
        const float scale = batch.Scale(bag);
        Term* terms = AtLeast(terms_, count + end - begin);
        for (int64_t i = begin; i < end; ++i) {
          // Written without a branch, which would be unpredictable when a table is shared out.
          const int32_t row = batch.rows[i];
          terms[count] = {segment.vectors + b * dim, batch.Weight(i, scale), row};
          const uint64_t hash = static_cast<uint32_t>(row) * 0x85ebca6bu;
          count += segment.Holds(row) & ((hash * parts) >> 32 == part);
        }
      }
    }
    return count;
  }

  // Gives each distinct row a group, and counts the group's terms in `ends_`.
  void Number(int64_t count) {
    int bits = 4;
    while (int64_t{1} << bits < 2 * count) ++bits;
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    int32_t* cells = AtLeast(cells_, mask + 1);
    int32_t* rows = AtLeast(rows_, count);
    int32_t* sizes = AtLeast(ends_, count);
    std::fill_n(cells, mask + 1, -1);
    Term* terms = terms_.data();
    int32_t groups = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t row = terms[i].key;
      uint64_t cell = Mix(static_cast<uint32_t>(row)) & mask;
      while (cells[cell] >= 0 && rows[cells[cell]] != row) cell = (cell + 1) & mask;
      if (cells[cell] < 0) {
        rows[groups] = row;
        sizes[groups] = 0;
        cells[cell] = groups++;
      }
      terms[i].key = cells[cell];
      ++sizes[cells[cell]];
    }
    size_ = groups;
  }

  void Sort(int64_t count) {
    int32_t* cursors = ends_.data();
    for (int32_t group = 0, start = 0; group < size_; ++group) {
      const int32_t size = cursors[group];
      cursors[group] = start;
      start += size;
    }
    Term* sorted = AtLeast(sorted_, count + kLookAhead);
    const Term* terms = terms_.data();
    for (int64_t i = 0; i < count; ++i) sorted[cursors[terms[i].key]++] = terms[i];
    std::fill_n(sorted + count, kLookAhead, Term{});
  }

  std::vector<Term> terms_, sorted_;
  std::vector<int32_t> cells_, rows_, ends_;
  int64_t size_ = 0;
};

}  // namespace oarlock
