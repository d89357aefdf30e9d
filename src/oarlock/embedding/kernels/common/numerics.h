// Scalar functions for both C++ and CUDA. They have no branches or library calls, so that loops
// over them vectorise, and so that a CPU and a GPU compute the same bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Marks a function that runs on both a CPU and a GPU. CUDA must inline it, or else the values that
// it gets by pointer would move from registers to memory.
#ifdef __CUDACC__
#define OARLOCK_SHARED __host__ __device__ __forceinline__
#else
#define OARLOCK_SHARED inline
#endif

namespace oarlock {

template <class To, class From>
OARLOCK_SHARED To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// NaN passes through.
OARLOCK_SHARED float Clip(float x, float lower, float upper) {
  x = x < lower ? lower : x;
  return x > upper ? upper : x;
}

// Splits e^x into power * (1 + fraction), with `power` a power of two.
OARLOCK_SHARED void SplitExp(float x, float& power, float& fraction) {
  x = Clip(x, -87.0f, 88.0f);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low mantissa bits.
  const float shifted = x * 1.44269504f + 12582912.0f;
  const float n = shifted - 12582912.0f;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  fraction = series * (r * r) + r;
  power = BitCast<float>((BitCast<uint32_t>(shifted) + 127u) << 23);
}

OARLOCK_SHARED float Expm1(float x) {
  float power, fraction;
  SplitExp(x, power, fraction);
  return power * fraction + (power - 1.0f);
}

// For a positive, normal x. Infinity and NaN give NaN.
OARLOCK_SHARED float Pow(float x, float exponent) {
  // x = 2^e * m with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
  const uint32_t bits = BitCast<uint32_t>(x) + (0x3f800000u - 0x3f3504f3u);
  const float e = static_cast<float>(static_cast<int32_t>(bits >> 23) - 127);
  const float m = BitCast<float>((bits & 0x007fffffu) + 0x3f3504f3u);
  const float s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  const float log_m =
      s * (2.0f + s2 * (2.0f / 3 + s2 * (0.4f + s2 * (2.0f / 7 + s2 * (2.0f / 9)))));
  float power, fraction;
  SplitExp(exponent * (e * 0.693147181f + log_m), power, fraction);
  return power * fraction + power + (x - x);
}

// The negative share by which l2 changes a weight while the clock moves by `elapsed`.
// `accumulator` is Adagrad's, or 1 for SGD.
OARLOCK_SHARED float DecayLoss(float elapsed, float accumulator) {
  return Expm1(-elapsed / std::sqrt(accumulator));
}

// Rounds to the nearest of the levels from `lower` to `upper`, `step` apart. Halves go up.
OARLOCK_SHARED float Quantize(float x, float lower, float upper, float step) {
  return std::floor((Clip(x, lower, upper) - lower) / step + 0.5f) * step + lower;
}

// Mix and Noise, and the 16-bit conversions below, match ../bits.py bit for bit.
OARLOCK_SHARED uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

OARLOCK_SHARED uint32_t Noise(uint32_t mixed_row, uint32_t column) {
  return Mix(mixed_row + column * 0x9e3779b9u);
}

struct BFloat16 {
  static OARLOCK_SHARED float Widen(uint16_t stored) {
    return BitCast<float>(uint32_t{stored} << 16);
  }

  static OARLOCK_SHARED uint16_t Round(float x, uint32_t noise) {
    const uint32_t rounded = (BitCast<uint32_t>(x) + (noise >> 16)) >> 16;
    return static_cast<uint16_t>(x != x ? 0x7fc0u : rounded);
  }
};

struct Float16 {
  // Subnormals go through integers, since XLA's threads flush float32 subnormals to zero.
  static OARLOCK_SHARED float Widen(uint16_t stored) {
    const uint32_t magnitude = stored & 0x7fffu;
    uint32_t bits = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    const float small = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f;
    bits = magnitude < 0x0400u ? BitCast<uint32_t>(small) : bits;
    return BitCast<float>(bits | (uint32_t{stored} & 0x8000u) << 16);
  }

  static OARLOCK_SHARED uint16_t Round(float x, uint32_t noise) {
    const uint32_t bits = BitCast<uint32_t>(x), magnitude = bits & 0x7fffffffu;
    const bool is_small = magnitude < 113u << 23;
    // Both forms hold the float16 code above 13 bits of fraction.
    const float scaled = BitCast<float>(is_small ? magnitude : 0u) * 0x1p37f;
    const uint32_t fixed =
        is_small ? static_cast<uint32_t>(static_cast<int32_t>(scaled)) : magnitude - (112u << 23);
    uint32_t code = (fixed + (noise >> 19)) >> 13;
    code = code > 0x7c00u ? 0x7c00u : code;
    code = magnitude > 0x7f800000u ? 0x7e00u : code;
    return static_cast<uint16_t>(code | (bits >> 16 & 0x8000u));
  }
};

}  // namespace oarlock
