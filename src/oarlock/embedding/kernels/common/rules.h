// Fused forms of the rules in oarlock.optim, which define them and which the tests compare with.
// The C++ and the CUDA kernels both use them.
//
// A rule works on `Columns`: some columns of one row, which each back end holds in its own way.
//   w[j], g[j], slots[s][j]  the weight, the summed gradient and the slots of column j
//   HasSlot(s)               whether the optimizer has slot s
//   row_sum, row_rate        row-wise Adagrad's new accumulator, and the rate over its root
//   Add(change)              adds change(j) to each w[j], and subtracts the decoupled weight decay
#pragma once

#include <cmath>
#include <cstdint>

#include "numerics.h"

namespace oarlock {

// In the order of _RULES in rules.py.
enum class Rule : int32_t {
  kSGD,
  kMomentum,
  kAdagrad,
  kRowwiseAdagrad,
  kAdagradMomentum,
  kAdadelta,
  kAdam,
  kRMSProp,
  kFTRL,
};

// The hyperparameters at one step. `own` holds those of the rule, as rules.py lists them.
struct Hyper {
  float learning_rate, weight_decay;
  float gradient_lower, gradient_upper, weight_lower, weight_upper;
  float own[8];
};

// Calls body(power), where power(x) is x^exponent.
template <class Body>
OARLOCK_SHARED void WithPower(float exponent, Body body) {
  if (exponent == 0.5f) {
    body([](float x) { return std::sqrt(x); });
  } else {
    body([exponent](float x) { return Pow(x, exponent); });
  }
}

template <class Columns>
OARLOCK_SHARED void ApplyMomentum(const Columns r, const Hyper& h) {
  const float lr = h.learning_rate, momentum = h.own[0];
  const bool nesterov = h.own[1] != 0;
  r.Add([=](int64_t j) {
    const float a = r.slots[0][j] = momentum * r.slots[0][j] + r.g[j];
    const float ahead = r.g[j] + momentum * a;
    return -lr * (nesterov ? ahead : a);
  });
}

template <class Columns>
OARLOCK_SHARED void ApplyAdagrad(const Columns r, const Hyper& h) {
  r.Add([r, lr = h.learning_rate](int64_t j) {
    const float n = r.slots[0][j] += r.g[j] * r.g[j];
    return -lr * r.g[j] / std::sqrt(n);
  });
}

template <class Columns>
OARLOCK_SHARED void ApplyScaled(const Columns r, float rate) {
  r.Add([=](int64_t j) { return -rate * r.g[j]; });
}

template <class Columns>
OARLOCK_SHARED void ApplyAdagradMomentum(const Columns r, const Hyper& h) {
  const float lr = h.learning_rate, momentum = h.own[0], b2 = h.own[3], gain = h.own[4];
  const float eps = h.own[5];
  const bool nesterov = h.own[1] != 0;
  WithPower(h.own[2], [=](auto power) {
    r.Add([=](int64_t j) {
      const float n = r.slots[0][j] = b2 * r.slots[0][j] + gain * r.g[j] * r.g[j];
      const float d = r.g[j] / power(n + eps);
      const float m = r.slots[1][j] = momentum * r.slots[1][j] + d;
      const float ahead = momentum * m + d;
      return -lr * (nesterov ? ahead : m);
    });
  });
}

template <class Columns>
OARLOCK_SHARED void ApplyAdadelta(const Columns r, const Hyper& h) {
  const float lr = h.learning_rate, rho = h.own[0], gain = h.own[1], eps = h.own[2];
  r.Add([=](int64_t j) {
    const float a = r.slots[0][j] = rho * r.slots[0][j] + gain * r.g[j] * r.g[j];
    const float d = r.g[j] * std::sqrt(r.slots[1][j] + eps) / std::sqrt(a + eps);
    r.slots[1][j] = rho * r.slots[1][j] + gain * d * d;
    return -lr * d;
  });
}

template <class Columns>
OARLOCK_SHARED void ApplyAdam(const Columns r, const Hyper& h) {
  const float step_size = h.own[0], b1 = h.own[1], gain1 = h.own[2], b2 = h.own[3];
  const float gain2 = h.own[4], eps_inside = h.own[5], eps_outside = h.own[6];
  r.Add([=](int64_t j) {
    const float m = r.slots[0][j] = b1 * r.slots[0][j] + gain1 * r.g[j];
    const float v = r.slots[1][j] = b2 * r.slots[1][j] + gain2 * r.g[j] * r.g[j];
    return -step_size * m / (std::sqrt(v + eps_inside) + eps_outside);
  });
}

template <bool kCentered, class Columns>
OARLOCK_SHARED void ApplyRMSProp(const Columns r, const Hyper& h) {
  const float lr = h.learning_rate, decay = h.own[0], gain = h.own[1], momentum = h.own[2];
  const float eps = h.own[3];
  r.Add([=](int64_t j) {
    float variance = r.slots[0][j] = decay * r.slots[0][j] + gain * r.g[j] * r.g[j];
    if constexpr (kCentered) {
      const float mean = r.slots[2][j] = decay * r.slots[2][j] + gain * r.g[j];
      variance = Clip(variance - mean * mean, 0, INFINITY);
    }
    return -(r.slots[1][j] = momentum * r.slots[1][j] + lr * r.g[j] / std::sqrt(variance + eps));
  });
}

template <class Columns>
OARLOCK_SHARED void ApplyFTRL(const Columns r, const Hyper& h) {
  const float scale = h.own[1], scale_over_lr = h.own[2], l1 = h.own[3] * scale;
  const float l2 = 2 * h.own[4] * scale, shrinkage = 2 * h.own[5], beta = h.own[6];
  if (std::isinf(scale_over_lr)) return r.Add([](int64_t) { return 0.0f; });  // a rate of 0
  WithPower(h.own[0], [=](auto power) {
    r.Add([=](int64_t j) {
      const float g = r.g[j], w = r.w[j], before = power(r.slots[0][j]);
      const float after = power(r.slots[0][j] += g * g);
      const float pull = (after - before) * scale_over_lr * w;
      const float z = r.slots[1][j] += scale * (g + shrinkage * w) - pull;
      const float curvature = (after + beta) * scale_over_lr + l2;
      const float target = (Clip(z, -l1, l1) - z) / curvature;
      return (curvature == 0 ? 0 : target) - w;
    });
  });
}

template <class Columns>
OARLOCK_SHARED void Apply(Rule rule, const Columns r, const Hyper& h) {
  switch (rule) {
    case Rule::kSGD:
      return ApplyScaled(r, h.learning_rate);
    case Rule::kMomentum:
      return ApplyMomentum(r, h);
    case Rule::kAdagrad:
      return ApplyAdagrad(r, h);
    case Rule::kRowwiseAdagrad:
      *r.slots[0] = r.row_sum;
      return ApplyScaled(r, r.row_rate);
    case Rule::kAdagradMomentum:
      return ApplyAdagradMomentum(r, h);
    case Rule::kAdadelta:
      return ApplyAdadelta(r, h);
    case Rule::kAdam:
      return ApplyAdam(r, h);
    case Rule::kRMSProp:
      return r.HasSlot(2) ? ApplyRMSProp<true>(r, h) : ApplyRMSProp<false>(r, h);
    case Rule::kFTRL:
      return ApplyFTRL(r, h);
  }
}

// Returns how many slots Apply reads, or -1 for an unknown rule.
inline int SlotsNeeded(Rule rule) {
  constexpr int kCounts[] = {0, 1, 1, 1, 2, 2, 2, 2, 2};
  const auto index = static_cast<uint32_t>(rule);
  return index < sizeof kCounts / sizeof *kCounts ? kCounts[index] : -1;
}

}  // namespace oarlock
