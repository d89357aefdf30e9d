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

// After Build, each row has a run of terms, whose sum is its gradient. Terms keep their batch
// order, so sums do not depend on the thread count.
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

  // The runs of equal ids among the sorted terms. Run g has the terms in [Begin(g), End(g)).
  struct Runs {
    const Term* starts;  // each run's id, and its first term
    int64_t size, first_row;

    int64_t Row(int64_t run) const { return first_row + starts[run].id; }
    int64_t Begin(int64_t run) const { return starts[run].source; }
    int64_t End(int64_t run) const { return starts[run + 1].source; }
  };

  // It gains nothing from wider vectors, so all instruction sets share one copy.
  __attribute__((noinline)) void Build(const Batch& batch, const Share& share, int64_t dim) {
    const Segment& table = *share.segments->front();
    first_row_ = table.first_row;
    const int64_t count = share.parts == 1 ? Collect<false>(batch, share, dim)
                                           : Collect<true>(batch, share, dim);
    SortTerms(terms_, spare_, count, table.rows);
    Divide(count);
  }

  Terms Sorted() const { return {terms_.data(), sources_.data()}; }
  Runs AllRuns() const { return {spare_.data(), size_, first_row_}; }

 private:
  static constexpr int64_t kLookAhead = 8;

  // Makes a term for each entry whose row is in the share, and returns their number.
  template <bool kIsShared>
  int64_t Collect(const Batch& batch, const Share& share, int64_t dim) {
    const uint64_t part = share.part, parts = share.parts;
    const int32_t *rows = batch.rows, *offsets = batch.offsets;
    const float *weights = batch.weights, *scales = batch.scales;
    Term* terms = nullptr;
    Source* sources = nullptr;
    int64_t room = 0;
    int64_t count = 0;
    uint32_t source = 0;
    for (const Segment* pointer : *share.segments) {
      const Segment segment = *pointer;
      // Written without a branch, which would be unpredictable when a table is shared out.
      const auto add = [&](int32_t row) {
        terms[count] = {static_cast<uint32_t>(row - segment.first_row), source};
        const uint64_t hash = static_cast<uint32_t>(row) * 0x85ebca6bu;
        const bool is_own = segment.Holds(row) & (!kIsShared || (hash * parts) >> 32 == part);
        count += is_own;
        return is_own;
      };
      const float* gradient = segment.vectors;
      const int64_t last_bag = segment.first_bag + segment.bags;
      for (int64_t bag = segment.first_bag; bag < last_bag; ++bag, gradient += dim) {
        // A source is kept only if a term uses it, so there are no more sources than terms.
        const int64_t needed = count + 1 + (offsets ? offsets[bag + 1] - offsets[bag] : 1);
        if (__builtin_expect(needed > room, false)) {
          room = std::max(needed, std::min(2 * needed, share.entries + 1));
          terms = AtLeast(terms_, room);
          sources = AtLeast(sources_, room);
        }
        const float scale = scales ? scales[bag] : 1.0f;
        if (!offsets) {
          sources[source] = {gradient, weights ? weights[bag] * scale : scale};
          source += add(rows[bag]);
        } else if (weights) {
          for (int64_t i = offsets[bag], end = offsets[bag + 1]; i < end; ++i) {
            sources[source] = {gradient, weights[i] * scale};
            source += add(rows[i]);
          }
        } else {
          const int64_t before = count;
          sources[source] = {gradient, scale};
          InBlocks(rows + offsets[bag], offsets[bag + 1] - offsets[bag],
                   [&](const auto& block, int64_t /*first*/) {
                     for (const int32_t row : block) add(row);
                   });
          source += count > before;
        }
      }
    }
    return count;
  }

  // Finds where each run of equal ids starts, and pads the terms for the look-ahead.
  void Divide(int64_t count) {
    Term* terms = AtLeast(terms_, count + kLookAhead);
    Term* starts = AtLeast(spare_, count + 1);
    int64_t runs = 0;
    uint32_t last = ~0u;
    InBlocks(terms, count, [&](const auto& block, int64_t first) {
      for (const Term term : block) {
        starts[runs] = {term.id, static_cast<uint32_t>(first++)};
        runs += term.id != last;
        last = term.id;
      }
    });
    starts[runs] = {0, static_cast<uint32_t>(count)};
    std::fill_n(terms + count, kLookAhead, Term{});
    size_ = runs;
  }

  std::vector<Source> sources_;
  std::vector<Term> terms_, spare_;
  int64_t first_row_ = 0, size_ = 0;
};

}  // namespace oarlock
