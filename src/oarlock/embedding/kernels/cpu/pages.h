// Asks Linux for huge pages, which it grants only to memory that has not been touched yet.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace oarlock {

constexpr uintptr_t kHugePage = 2 << 20;

// For results that are about to be written whole. XLA allocates a step's temporaries as one block,
// which malloc maps afresh at each step from 32 MB up. Faulting that in by small pages takes
// several times as long as the kernels do.
inline void AdviseHugePages([[maybe_unused]] const std::vector<xla::ffi::AnyBuffer>& results) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kMaxPadding = 256;
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  for (const xla::ffi::AnyBuffer& buffer : results) {
    const auto start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
    ranges.push_back({start, start + buffer.size_bytes()});
  }
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 0; i < ranges.size();) {
    // Neighbours are joined, since each alone may hold no whole page.
    auto [start, end] = ranges[i];
    while (++i < ranges.size() && ranges[i].first <= end + kMaxPadding) {
      end = std::max(end, ranges[i].second);
    }
    start += -start % kHugePage;
    end -= end % kHugePage;
    if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace oarlock
