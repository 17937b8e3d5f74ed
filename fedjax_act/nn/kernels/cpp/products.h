// Small matrix products whose operands are in the cache.
#pragma once

#include "simd.h"

// `count` matrices, `stride` apart. Rows are `pitch` apart, and their entries `step`.
struct Matrices {
  float* data;
  Index stride, pitch, step = 1;

  INLINE float* at(Index matrix, Index row, Index column = 0) const {
    return data + matrix * stride + row * pitch + column * step;
  }
  Matrices from(Index row, Index column) const { return {at(0, row, column), stride, pitch, step}; }
  Matrices transposed() const { return {data, stride, step, pitch}; }
};

struct Products {
  Matrices a, b, c;
  Index count, rows, depth, columns;
  bool accumulate;

  void compute() const {
    for (Index matrix = 0; matrix < count; matrix++) strips<kMostVectors>(matrix, 0);
  }

 private:
  // A tile's sums stay in registers, of which AVX2 has 16, and AVX-512 and ARM have 32.
  static constexpr int kMostVectors = kLanes == 8 ? 2 : 4;
  static constexpr int most_rows(int vectors) { return kLanes == 8 ? 6 : vectors == 4 ? 4 : 8; }

  template <int kVectors>
  INLINE void strips(Index matrix, Index column) const {
    for (; column + (kVectors - 1) * kLanes < columns; column += kVectors * kLanes) {
      tiles<most_rows(kVectors), kVectors>(matrix, 0, column);
    }
    if constexpr (kVectors > 1) strips<kVectors / 2>(matrix, column);
  }

  template <int kRows, int kVectors>
  INLINE void tiles(Index matrix, Index row, Index column) const {
    for (; row + kRows <= rows; row += kRows) {
      tile<kRows, kVectors>(a.at(matrix, row), b.at(matrix, 0) + column,
                            c.at(matrix, row) + column);
    }
    if constexpr (kRows > 1) tiles<kRows == 6 ? 4 : kRows / 2, kVectors>(matrix, row, column);
  }

  template <int kRows, int kVectors>
  INLINE void tile(const float* left, const float* right, float* out) const {
    const Index a_pitch = a.pitch, a_step = a.step, b_pitch = b.pitch, c_pitch = c.pitch;
    Vector sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        sums[r][v] = Vector{};
        __builtin_prefetch(out + r * c_pitch + v * kLanes, 1);
      }
    }
    for (Index k = depth; k > 0; k--, left += a_step, right += b_pitch) {
      Vector line[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) line[v] = in_register(load(right + v * kLanes));
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += left[r * a_pitch] * line[v];
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        float* const to = out + r * c_pitch + v * kLanes;
        store(to, accumulate ? load(to) + sums[r][v] : sums[r][v]);
      }
    }
  }
};

// c = a b, or c += a b, for each of `count` matrices. The rows of b and c are whole vectors.
inline void multiply(const Matrices& a, const Matrices& b, const Matrices& c, Index count,
                     Index rows, Index depth, Index columns, bool accumulate) {
  Products{a, b, c, count, rows, depth, columns, accumulate}.compute();
}
