// Run-time choice of the instruction set, and the register-blocked sum that both kernels use.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

// For loops over a row's columns, whose iterations are independent.
#define OARLOCK_SIMD _Pragma("omp simd")

namespace oarlock {

// The floats per vector that this CPU offers: 4 (SSE2, NEON), 8 (AVX2) or 16 (AVX-512).
inline int SupportedLanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    return 16;
  }
  if (__builtin_cpu_supports("avx2")) return 8;
#endif
  return 4;
}

// `flatten` inlines the whole job, so that it is compiled once for each instruction set while
// code outside these functions stays runnable on any CPU.
#if defined(__x86_64__)
template <class Job>
__attribute__((target("avx512f,avx512bw,avx512vl"), flatten)) void Run16(const Job& job,
                                                                         int64_t task) {
  job.template Run<16>(task);
}

template <class Job>
__attribute__((target("avx2"), flatten)) void Run8(const Job& job, int64_t task) {
  job.template Run<8>(task);
}
#endif

template <class Job>
__attribute__((flatten)) void Run4(const Job& job, int64_t task) {
  job.template Run<4>(task);
}

template <class Job>
void RunVectorised([[maybe_unused]] int lanes, const Job& job, int64_t task) {
#if defined(__x86_64__)
  if (lanes == 16) return Run16(job, task);
  if (lanes == 8) return Run8(job, task);
#endif
  Run4(job, task);
}

template <int64_t kValue>
using Constant = std::integral_constant<int64_t, kValue>;

// For the usual widths of a row, calls body(width) with the width as a type, and returns true. The
// compiler then unrolls the loops over a row and keeps it in registers. That leaves so few
// instructions for each row that the CPU can work on several at once.
template <class Body>
inline bool WithUsualDim(int64_t dim, Body body) {
  const auto attempt = [&](auto usual) {
    if (dim == usual) body(usual);
    return dim == usual;
  };
  return attempt(Constant<4>{}) || attempt(Constant<16>{}) || attempt(Constant<32>{}) ||
         attempt(Constant<64>{}) || attempt(Constant<128>{});
}

inline void Prefetch(const void* start, int64_t bytes) {
  const char* first = static_cast<const char*>(start);
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(first + i, 0, 2);
  if (bytes % 64) __builtin_prefetch(first + bytes - 1, 0, 2);  // such rows straddle cache lines
  // Without this, GCC finds that a function which only prefetches has no effect, and drops it.
  asm volatile("");
}

// Scratch space in which no vector straddles two cache lines.
struct AlignedFloats {
  explicit AlignedFloats(int64_t count) : storage(count + 15) {}

  std::vector<float> storage;
  float* const data = storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % 64 / 4;
};

template <int kLanes>
struct Vector {
  typedef float Type __attribute__((vector_size(4 * kLanes)));
};

template <>
struct Vector<1> {
  using Type = float;
};

// out[column:dim] = the sum over i in [begin, end) of terms.Weight(i) * terms.Row(i), in that
// order, skipping null rows. Columns go in the widest blocks that fit in registers.
template <int kLanes, int kVectors = 8, class Terms>
inline void SumRows(const Terms& terms, int64_t begin, int64_t end, int64_t dim, float* out,
                    int64_t column = 0) {
  using V = typename Vector<kLanes>::Type;
  constexpr int kWidth = kLanes * kVectors;
  for (; column + kWidth <= dim; column += kWidth) {
    V sums[kVectors] = {};
    for (int64_t i = begin; i < end; ++i) {
      if (const float* ahead = terms.Ahead(i)) Prefetch(ahead + column, 4 * kWidth);
      const float* row = terms.Row(i);
      if (!row) continue;
      const float weight = terms.Weight(i);
#pragma GCC unroll 8
      for (int k = 0; k < kVectors; ++k) {
        V value;
        std::memcpy(&value, row + column + k * kLanes, sizeof value);
        sums[k] += weight * value;
      }
    }
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) {
      const V sum = sums[k];
      std::memcpy(out + column + k * kLanes, &sum, sizeof sum);
    }
  }
  if (column == dim) return;
  if constexpr (kVectors > 1) {
    SumRows<kLanes, kVectors / 2>(terms, begin, end, dim, out, column);
  } else if constexpr (kLanes > 1) {
    SumRows<(kLanes > 4 ? kLanes / 2 : 1), 1>(terms, begin, end, dim, out, column);
  }
}

}  // namespace oarlock
