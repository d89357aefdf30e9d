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
  uint32_t cursors[1 << kMaxDigitBits];
  for (int shift = 0; shift < id_bits; shift += bits) {
    const Term* from = terms.data();
    Term* to = AtLeast(spare, count);
    std::fill_n(cursors, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++cursors[from[i].id >> shift & mask];
    for (uint32_t digit = 0, start = 0; digit <= mask; ++digit) {
      const uint32_t size = cursors[digit];
      cursors[digit] = start;
      start += size;
    }
    for (int64_t i = 0; i < count; ++i) {
      const Term term = from[i];
      to[cursors[term.id >> shift & mask]++] = term;
    }
    terms.swap(spare);
  }
}

}  // namespace oarlock
