// The transforms of Winograd's algorithm, which come from interpolating at `kSpan` points.
//
// The points are 0, then pairs of p and -p, then infinity. Within a pair, the even and the odd
// powers are summed only once. Each sum starts with a term whose factor is 1.
#pragma once

#include "simd.h"

template <int kSpan>
struct Points {
  static constexpr int kPairs = kSpan / 2 - 1;

  float powers[kPairs][kSpan] = {};  // of each p
  // Polynomials in x * x, from the lowest power on, whose roots are all pairs or all but one.
  float all[kPairs + 1] = {}, others[kPairs][kPairs + 1] = {};
  float scales[kSpan] = {};  // Lagrange's denominators, inverted

  constexpr Points() {
    constexpr float kPositive[] = {1, 2, 0.5};
    for (int pair = 0; pair < kPairs; pair++) {
      powers[pair][0] = 1;
      for (int i = 1; i < kSpan; i++) powers[pair][i] = powers[pair][i - 1] * kPositive[pair];
    }
    expand(all, -1);
    scales[0] = 1 / all[0], scales[kSpan - 1] = 1;
    for (int pair = 0; pair < kPairs; pair++) {
      expand(others[pair], pair);
      float denominator = 0;
      for (int i = 0; i < kPairs; i++) denominator += 2 * others[pair][i] * powers[pair][2 * i + 2];
      scales[2 * pair + 1] = scales[2 * pair + 2] = 1 / denominator;
    }
  }

 private:
  constexpr void expand(float* polynomial, int left_out) {
    polynomial[0] = 1;
    for (int pair = 0; pair < kPairs; pair++) {
      if (pair == left_out) continue;
      for (int i = kPairs; i >= 0; i--) {
        polynomial[i] = (i ? polynomial[i - 1] : 0) - powers[pair][2] * polynomial[i];
      }
    }
  }
};

// A polynomial's values at the points, from its `kCount` coefficients. That is A, and G but for
// the scales.
template <int kCount, int kSpan>
struct Evaluation {
  static constexpr int kFrom = kCount, kTo = kSpan;
  static constexpr Points<kSpan> kPoints{};

  static INLINE void apply(const Vector* from, Vector* to) {
    to[0] = from[0], to[kSpan - 1] = from[kCount - 1];
    UNROLL for (int pair = 0; pair < kPoints.kPairs; pair++) {
      const float* const powers = kPoints.powers[pair];
      Vector halves[] = {from[0], from[1]};
      UNROLL for (int i = 2; i < kCount; i++) halves[i % 2] += powers[i - i % 2] * from[i];
      to[2 * pair + 1] = halves[0] + powers[1] * halves[1];
      to[2 * pair + 2] = halves[0] - powers[1] * halves[1];
    }
  }

  static INLINE void apply_transposed(const Vector* from, Vector* to) {
    UNROLL for (int pair = 0; pair < kPoints.kPairs; pair++) {
      const Vector plus = from[2 * pair + 1], minus = from[2 * pair + 2];
      const Vector halves[] = {plus + minus, plus - minus};
      UNROLL for (int i = 0; i < kCount; i++) {
        const Vector term = kPoints.powers[pair][i] * halves[i % 2];
        to[i] = pair ? to[i] + term : term;
      }
    }
    to[0] += from[0], to[kCount - 1] += from[kSpan - 1];
  }
};

// B', whose rows are the coefficients of Lagrange's numerators.
template <int kSpan>
struct Numerators {
  static constexpr int kFrom = kSpan, kTo = kSpan, kPairs = Points<kSpan>::kPairs;
  static constexpr Points<kSpan> kPoints{};

  static INLINE void apply(const Vector* from, Vector* to) {
    to[0] = weighted<kPairs>(kPoints.all, from);
    to[kSpan - 1] = weighted<kPairs>(kPoints.all, from + 1);
    UNROLL for (int pair = 0; pair < kPairs; pair++) {
      const Vector even = weighted<kPairs - 1>(kPoints.others[pair], from + 2);
      const Vector odd = weighted<kPairs - 1>(kPoints.others[pair], from + 1);
      to[2 * pair + 1] = even + kPoints.powers[pair][1] * odd;
      to[2 * pair + 2] = even - kPoints.powers[pair][1] * odd;
    }
  }

  static INLINE void apply_transposed(const Vector* from, Vector* to) {
    UNROLL for (int i = 0; i <= kPairs; i++) {
      to[2 * i] = kPoints.all[i] * from[0], to[2 * i + 1] = kPoints.all[i] * from[kSpan - 1];
    }
    UNROLL for (int pair = 0; pair < kPairs; pair++) {
      const Vector plus = from[2 * pair + 1], minus = from[2 * pair + 2];
      UNROLL for (int i = 0; i < kPairs; i++) {
        to[2 * i + 2] += kPoints.others[pair][i] * (plus + minus);
        to[2 * i + 1] += kPoints.others[pair][i] * kPoints.powers[pair][1] * (plus - minus);
      }
    }
  }

 private:
  // Every second entry of `from`, weighted by the coefficients of a polynomial.
  template <int kDegree>
  static INLINE Vector weighted(const float* polynomial, const Vector* from) {
    Vector sum = from[2 * kDegree];
    UNROLL for (int i = 0; i < kDegree; i++) sum += polynomial[i] * from[2 * i];
    return sum;
  }
};

template <class Transform>
struct Transposed {
  static constexpr int kFrom = Transform::kTo, kTo = Transform::kFrom;
  static INLINE void apply(const Vector* from, Vector* to) {
    Transform::apply_transposed(from, to);
  }
};

// Unrolling the longer loops of the larger tiles would gain little, and slow the build.
template <int kCount, bool kUnrolled, class Step>
INLINE void repeat(Step step) {
  if constexpr (kUnrolled) {
    UNROLL for (int i = 0; i < kCount; i++) step(i);
  } else {
    for (int i = 0; i < kCount; i++) step(i);
  }
}

// Down the columns of the tile that `read(row, column)` gives, then along its rows.
template <class Transform, class Read, class Write>
INLINE void both_ways(Read read, Write write) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  constexpr bool kSmall = std::max(kFrom, kTo) <= 6;
  Vector halfway[kFrom][kTo], before[kFrom], after[kTo];
  repeat<kFrom, kSmall>([&](int j) LAMBDA {
    UNROLL for (int i = 0; i < kFrom; i++) before[i] = read(i, j);
    Transform::apply(before, halfway[j]);
  });
  repeat<kTo, kSmall>([&](int i) LAMBDA {
    UNROLL for (int j = 0; j < kFrom; j++) before[j] = halfway[j][i];
    Transform::apply(before, after);
    UNROLL for (int j = 0; j < kTo; j++) write(i, j, after[j]);
  });
}
