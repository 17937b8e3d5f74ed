// The activations that a layer can apply, each with its slope at `x`, where its value is `y`.
#pragma once

#include "simd.h"

// In the order of `FUSED_ACTIVATIONS`.
enum class Activation {
  kLinear,
  kTanh,
  kHardTanh,
  kRelu,
  kLeakyRelu,
  kSwish,
  kMish,
  kGelu,
  kRelu6
};

// A NaN stays a NaN.
INLINE Vector clamp(Vector x, float low, float high) {
  x = x < low ? broadcast(low) : x;
  return x > high ? broadcast(high) : x;
}

// exp(x) is power * (1 + rest), with a power of two, and a rest that is precise however small.
struct Exponential {
  Vector power, rest;

  INLINE explicit Exponential(Vector x) {
    constexpr float kRounder = 12583039;  // Adding it leaves round(v) + 127 in the lowest bits.
    // Every activation has levelled off by 40. Below -40 the result is exactly 0, as it may be
    // multiplied by any x: at -88, the power has no bit set.
    x = x < -40 ? broadcast(-88) : x;
    x = x > 40 ? broadcast(40) : x;
    Vector shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // log(2), in two parts
    Vector series = broadcast(1.f / 5040);
    UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f}) {
      series = series * r + term;
    }
    power = Vector(Integers(shifted) << 23), rest = series * r;
  }
  INLINE Vector value() const { return power * rest + power; }
  INLINE Vector minus_one() const { return power * rest + (power - 1); }
};

// Far out, a gate is exactly 0 or 1. The slopes below multiply by that 0 first, so that a huge x
// neither overflows nor swallows the 1.
INLINE Vector sigmoid(Vector x) {
  Vector e = Exponential(x).value();
  return e / (1 + e);
}

struct Linear {
  static INLINE Vector value(Vector x) { return x; }
  static INLINE Vector slope(Vector, Vector) { return broadcast(1); }
};

struct Tanh {
  static INLINE Vector value(Vector x) {
    Vector grown = Exponential(x + x).minus_one();
    return grown / (grown + 2);
  }
  static INLINE Vector slope(Vector, Vector y) { return (1 + y) * (1 - y); }
};

struct HardTanh {
  static INLINE Vector value(Vector x) { return clamp(x, -1, 1); }
  static INLINE Vector slope(Vector x, Vector y) { return x == y ? broadcast(1) : Vector{}; }
};

struct Relu {
  static INLINE Vector value(Vector x) { return x < 0 ? Vector{} : x; }
  static INLINE Vector slope(Vector, Vector y) { return y > 0 ? broadcast(1) : Vector{}; }
};

struct Relu6 {
  static INLINE Vector value(Vector x) { return clamp(x, 0, 6); }
  static INLINE Vector slope(Vector, Vector y) {
    return (y > 0) & (y < 6) ? broadcast(1) : Vector{};
  }
};

struct LeakyRelu {
  static INLINE Vector value(Vector x) { return x >= 0 ? x : x * 0.01f; }
  static INLINE Vector slope(Vector x, Vector) { return x >= 0 ? broadcast(1) : broadcast(0.01f); }
};

struct Swish {
  static INLINE Vector value(Vector x) { return x * sigmoid(x); }
  static INLINE Vector slope(Vector x, Vector y) {
    Vector open = sigmoid(x);
    return open + y * (1 - open);
  }
};

struct Mish {
  static INLINE Vector gate(Vector e) { return e * (e + 2) / (e * (e + 2) + 2); }  // of exp(x)
  static INLINE Vector value(Vector x) { return x * gate(Exponential(x).value()); }
  static INLINE Vector slope(Vector x, Vector) {
    Vector e = Exponential(x).value(), open = gate(e);
    return open + x * (1 - open) * (1 + open) * e / (1 + e);
  }
};

// The tanh form, since (1 + tanh(u)) / 2 is sigmoid(2u).
struct Gelu {
  static constexpr float kScale = 1.59576912f, kCubic = 0.044715f;
  static INLINE Vector gate(Vector x) { return sigmoid(kScale * x * (1 + kCubic * x * x)); }
  static INLINE Vector value(Vector x) { return x * gate(x); }
  static INLINE Vector slope(Vector x, Vector y) {
    Vector open = gate(x), bend = y * (1 - open) * kScale;
    return open + bend + bend * x * (3 * kCubic * x);
  }
};

// Chooses once, outside of the loops in `use`.
template <class Use>
INLINE void with_activation(Activation activation, Use use) {
  switch (activation) {
    case Activation::kLinear:
      return use(Linear());
    case Activation::kTanh:
      return use(Tanh());
    case Activation::kHardTanh:
      return use(HardTanh());
    case Activation::kRelu:
      return use(Relu());
    case Activation::kLeakyRelu:
      return use(LeakyRelu());
    case Activation::kSwish:
      return use(Swish());
    case Activation::kMish:
      return use(Mish());
    case Activation::kGelu:
      return use(Gelu());
    case Activation::kRelu6:
      return use(Relu6());
  }
}
