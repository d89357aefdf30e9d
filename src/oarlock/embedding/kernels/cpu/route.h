// Lists the distinct rows that one device's share of a batch needs from each shard. It runs on the
// host, and sharded/_routing.py defines the result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "sort.h"

namespace oarlock {

// A table's first row in its stack, and then its TableLocation from sharded/_placement.py.
struct RoutedTable {
  int64_t stack_row, first_row, first_shard, stride;
};

struct Routing {
  const RoutedTable* tables;  // in the order of their rows
  int64_t table_count, stack_rows, shards;
};

// Replaces each of `rows` that is not -1 by its position in `distinct_rows`, which has `size` items
// too. `shard_offsets` has one more than there are shards.
inline void Route(const Routing& routing, int32_t* rows, int64_t size, int32_t* distinct_rows,
                  int32_t* shard_offsets) {
  std::vector<Term> terms(size), spare;
  int64_t count = 0;
  for (uint32_t entry = 0; entry < size; ++entry) {
    terms[count] = {static_cast<uint32_t>(rows[entry]), entry};
    count += rows[entry] >= 0;
  }
  SortTerms(terms, spare, count, routing.stack_rows);

  // Number the distinct rows of the stack in rising order.
  std::vector<uint32_t> stack_rows(count);
  int32_t last = -1;
  for (uint32_t i = 0, previous = ~0u; i < count; previous = terms[i++].id) {
    last += terms[i].id != previous;
    stack_rows[last] = terms[i].id;
    rows[terms[i].source] = last;
  }
  const int64_t distinct = last + 1;

  // A shard does not hold its tables in the stack's order, so the rows are sorted once more.
  std::vector<uint32_t> shards(distinct);
  std::fill_n(shard_offsets, routing.shards + 1, 0);
  const RoutedTable* table = routing.tables;
  const RoutedTable* last_table = table + routing.table_count - 1;
  uint32_t highest = 0;
  for (uint32_t i = 0; i < distinct; ++i) {
    while (table != last_table && table[1].stack_row <= stack_rows[i]) ++table;
    const auto id = static_cast<uint32_t>(stack_rows[i] - table->stack_row);
    const auto stride = static_cast<uint32_t>(table->stride);
    const int64_t shard = table->first_shard + id % stride;
    shards[i] = static_cast<uint32_t>(shard < routing.shards ? shard : shard - routing.shards);
    terms[i] = {static_cast<uint32_t>(table->first_row + id / stride), i};
    highest = std::max(highest, terms[i].id);
    ++shard_offsets[shards[i] + 1];
  }
  const auto by_id = [](Term a, Term b) { return a.id < b.id; };
  if (!std::is_sorted(terms.begin(), terms.begin() + distinct, by_id)) {
    SortTerms(terms, spare, distinct, int64_t{highest} + 1);
  }

  for (int64_t shard = 0; shard < routing.shards; ++shard) {
    shard_offsets[shard + 1] += shard_offsets[shard];
  }
  std::vector<int32_t> cursors(shard_offsets, shard_offsets + routing.shards), positions(distinct);
  for (int64_t i = 0; i < distinct; ++i) {
    const int32_t position = cursors[shards[terms[i].source]]++;
    positions[terms[i].source] = position;
    distinct_rows[position] = static_cast<int32_t>(terms[i].id);
  }
  std::fill(distinct_rows + distinct, distinct_rows + size, -1);
  for (int64_t entry = 0; entry < size; ++entry) {
    if (rows[entry] >= 0) rows[entry] = positions[rows[entry]];
  }
}

}  // namespace oarlock
