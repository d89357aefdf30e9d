// A radix sort of rows. Unlike a hash table it has no branch to mispredict, and rows in rising
// order miss fewer cache lines and pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace oarlock {

// An id, and a number that says where it came from.
struct Term {
  uint32_t id, source;
};

// Grows a buffer that is kept between calls, and returns its data.
template <class T>
T* AtLeast(std::vector<T>& buffer, int64_t size) {
  if (static_cast<int64_t>(buffer.size()) < size) buffer.resize(size);
  return buffer.data();
}

inline int BitWidth(uint64_t value) { return 64 - __builtin_clzll(value | 1); }

constexpr int kBlockSize = 4;

// Calls body(block, first) with copies of a few items at a time, which start at items[first].
//
// It is for loops that store to an address which they compute from each item. A CPU may hold the
// load of the next item back until it knows that address. With a block in registers, it waits only
// once for each block.
template <class T, class Body>
inline void InBlocks(const T* items, int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kBlockSize <= count; first += kBlockSize) {
    T block[kBlockSize];
    for (int k = 0; k < kBlockSize; ++k) block[k] = items[first + k];
    body(block, first);
  }
  for (; first < count; ++first) {
    const T block[] = {items[first]};
    body(block, first);
  }
}

// Sorts the first `count` terms by id, which is below `rows`, and keeps equal ones in order. With
// few terms it uses small digits, because each pass has to clear a counter for every value of a
// digit. It gains nothing from wider vectors, so all instruction sets share one copy.
__attribute__((noinline)) inline void SortTerms(std::vector<Term>& terms, std::vector<Term>& spare,
                                                int64_t count, int64_t rows) {
  constexpr int kMaxDigitBits = 11;
  const int id_bits = std::min(BitWidth(rows - 1), 31);
  const int most = std::clamp(BitWidth(count), 4, kMaxDigitBits);
  const int passes = (id_bits + most - 1) / most, bits = (id_bits + passes - 1) / passes;
  const uint32_t mask = (1u << bits) - 1;
  // Each pass counts the digits of the next, which saves reading the terms twice.
  uint32_t counters[2][1 << kMaxDigitBits];
  uint32_t *cursors = counters[0], *next = counters[1];
  std::fill_n(cursors, mask + 1, 0);
  InBlocks(terms.data(), count, [&](const auto& block, int64_t /*first*/) {
    for (const Term term : block) ++cursors[term.id & mask];
  });
  for (int shift = 0; shift < id_bits; shift += bits) {
    const Term* from = terms.data();
    Term* to = AtLeast(spare, count);
    for (uint32_t digit = 0, start = 0; digit <= mask; ++digit) {
      const uint32_t size = cursors[digit];
      cursors[digit] = start;
      start += size;
    }
    const bool is_last = shift + bits >= id_bits;
    if (!is_last) std::fill_n(next, mask + 1, 0);
    InBlocks(from, count, [&](const auto& block, int64_t /*first*/) {
      uint32_t places[kBlockSize];
      int k = 0;
      for (const Term term : block) places[k++] = cursors[term.id >> shift & mask]++;
      if (!is_last) {
        for (const Term term : block) ++next[term.id >> (shift + bits) & mask];
      }
      k = 0;
      for (const Term term : block) to[places[k++]] = term;
    });
    std::swap(cursors, next);
    terms.swap(spare);
  }
}

}  // namespace oarlock
