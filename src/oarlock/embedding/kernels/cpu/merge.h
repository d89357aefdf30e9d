// Groups a batch's entries by row.
#pragma once

#include <algorithm>
#include <vector>

#include "sort.h"
#include "table.h"

namespace oarlock {

// The rows of one table that a task updates: those whose hash falls in `part` of `parts`.
struct Share {
  const std::vector<const Segment*>* segments;  // all of the table's
  int64_t entries;                              // in those segments
  uint32_t part, parts;
};

// After Build, group g is row `Row(g)`, and its gradient is the sum of the terms in
// [Begin(g), End(g)). Terms keep their batch order, so sums do not depend on the thread count.
class Groups {
 public:
  // A gradient and its factor. A bag's entries share one, unless they have weights.
  struct Source {
    const float* gradient;
    float weight;
  };

  // The sorted terms, in the form that SumRows adds up.
  struct Terms {
    const Term* terms;
    const Source* sources;

    const float* Row(int64_t i) const { return sources[terms[i].source].gradient; }
    const float* Ahead(int64_t i) const { return Row(i + kLookAhead); }
    float Weight(int64_t i) const { return sources[terms[i].source].weight; }
  };

  void Build(const Batch& batch, const Share& share, int64_t dim) {
    const Segment& table = *share.segments->front();
    first_row_ = table.first_row;
    const int64_t count = Collect(batch, share, dim);
    SortTerms(terms_, spare_, count, table.rows);
    Divide(count);
  }

  int64_t Size() const { return size_; }
  int64_t Row(int64_t group) const { return first_row_ + terms_[starts_[group]].id; }
  int64_t Begin(int64_t group) const { return starts_[group]; }
  int64_t End(int64_t group) const { return starts_[group + 1]; }
  Terms Sorted() const { return {terms_.data(), sources_.data()}; }

 private:
  static constexpr int64_t kLookAhead = 12;

  // Makes a term for each entry whose row is in the share, and returns their number.
  int64_t Collect(const Batch& batch, const Share& share, int64_t dim) {
    const uint64_t part = share.part, parts = share.parts;
    const int32_t* rows = batch.rows;
    int64_t count = 0;
    uint32_t source = 0;
    for (const Segment* pointer : *share.segments) {
      const Segment segment = *pointer;
      for (int64_t b = 0; b < segment.bags; ++b) {
        const int64_t bag = segment.first_bag + b;
        const int64_t begin = batch.Start(bag), end = batch.Start(bag + 1);
        const Source whole{segment.vectors + b * dim, batch.Scale(bag)};
        Term* terms = AtLeast(terms_, count + end - begin);
        Source* sources = AtLeast(sources_, source + (batch.weights ? end - begin : 1));
        // Written without a branch, which would be unpredictable when a table is shared out.
        const auto add = [&](int32_t row) {
          terms[count] = {static_cast<uint32_t>(row - segment.first_row), source};
          const uint64_t hash = static_cast<uint32_t>(row) * 0x85ebca6bu;
          const bool is_own = segment.Holds(row) & ((hash * parts) >> 32 == part);
          count += is_own;
          return is_own;
        };
        if (batch.weights) {
          for (int64_t i = begin; i < end; ++i) {
            sources[source] = {whole.gradient, batch.Weight(i, whole.weight)};
            source += add(rows[i]);
          }
        } else {
          const int64_t before = count;
          sources[source] = whole;
          for (int64_t i = begin; i < end; ++i) add(rows[i]);
          source += count > before;
        }
      }
    }
    return count;
  }

  // Finds where each run of equal ids starts, and pads the terms for the look-ahead.
  void Divide(int64_t count) {
    Term* terms = AtLeast(terms_, count + kLookAhead);
    int32_t* starts = AtLeast(starts_, count + 1);
    int64_t groups = 0;
    for (uint32_t i = 0, last = ~0u; i < count; last = terms[i++].id) {
      starts[groups] = i;
      groups += terms[i].id != last;
    }
    starts[groups] = count;
    std::fill_n(terms + count, kLookAhead, Term{});
    size_ = groups;
  }

  std::vector<Source> sources_;
  std::vector<Term> terms_, spare_;
  std::vector<int32_t> starts_;
  int64_t first_row_ = 0, size_ = 0;
};

}  // namespace oarlock
