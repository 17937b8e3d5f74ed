// Small matrix products whose operands are in the cache.
#pragma once

#include "simd.h"

// The offsets of a matrix's rows or columns are evenly spaced, or listed.
struct Even {
  Index step;

  INLINE Index operator[](Index i) const { return i * step; }
};
using Listed = const Index*;

// One matrix, with an entry at `data + rows[i] + columns[j]`.
template <class RowOffsets, class ColumnOffsets>
struct View {
  float* data;
  RowOffsets rows;
  ColumnOffsets columns;

  View<ColumnOffsets, RowOffsets> transposed() const { return {data, columns, rows}; }
  View<RowOffsets, Even> in_vectors() const {
    return {data, rows, {kLanes}};
  }  // of adjacent columns
};

// `count` matrices, `stride` apart. Rows are `pitch` apart, and their entries `step`.
struct Matrices {
  float* data;
  Index stride, pitch, step = 1;

  INLINE float* at(Index matrix, Index row, Index column = 0) const {
    return data + matrix * stride + row * pitch + column * step;
  }
  Matrices from(Index row, Index column) const { return {at(0, row, column), stride, pitch, step}; }
  Matrices transposed() const { return {data, stride, step, pitch}; }
  View<Even, Even> view(Index matrix) const { return {at(matrix, 0), {pitch}, {step}}; }
};

template <class A, class B, class C>
struct Product {
  A a;
  B b;
  C c;
  Index rows, depth, vectors;
  bool accumulate;

  INLINE void compute() const { strips<kMostVectors>(0); }

 private:
  // A tile's sums stay in registers, of which AVX2 has 16, and AVX-512 and ARM have 32.
  static constexpr int kMostVectors = kLanes == 8 ? 2 : 4;
  static constexpr int most_rows(int vectors) {
    return kLanes == 8 ? (vectors == 1 ? 8 : 12 / vectors) : vectors > 2 ? 4 : 8;
  }

  // One vector alone needs a load for each multiplication, so three go together where they end.
  template <int kVectors>
  INLINE void strips(Index vector) const {
    for (; vector + kVectors <= vectors && vector + 3 != vectors; vector += kVectors) {
      tiles<most_rows(kVectors), kVectors>(0, vector);
    }
    if constexpr (kVectors == kMostVectors) {
      if (vector + 3 == vectors) return tiles<most_rows(3), 3>(0, vector);
    }
    if constexpr (kVectors > 1) strips<kVectors / 2>(vector);
  }

  // Too few sums wait for each other, so eight last rows go as four and four.
  template <int kRows, int kVectors>
  INLINE void tiles(Index row, Index vector) const {
    for (; row + kRows <= rows && (kRows != 6 || row + 8 != rows); row += kRows) {
      tile<kRows, kVectors>(row, vector);
    }
    if constexpr (kRows > 1) tiles<(kRows > 4 ? 4 : kRows - 1), kVectors>(row, vector);
  }

  template <int kRows, int kVectors>
  INLINE void tile(Index row, Index vector) const {
    auto out = [&](int r, int v) { return c.data + c.rows[row + r] + c.columns[vector + v]; };
    const float *left[kRows], *const right = b.data + vector * kLanes;
    Vector sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      left[r] = a.data + a.rows[row + r];
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = Vector{};
      __builtin_prefetch(out(r, 0), 1);
    }
    for (Index k = 0; k < depth; k++) {
      const Index column = a.columns[k];
      Vector line[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        line[v] = in_register(load(right + b.rows[k] + v * kLanes));
      }
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += left[r][column] * line[v];
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        float* const to = out(r, v);
        store(to, accumulate ? load(to) + sums[r][v] : sums[r][v]);
      }
    }
  }
};

// c = a b, or c += a b. The rows of b are whole, adjacent vectors. The columns of c count vectors.
template <class A, class B, class C>
void multiply(A a, B b, C c, Index rows, Index depth, Index columns, bool accumulate) {
  Product<A, B, C>{a, b, c, rows, depth, divide_up(columns, kLanes), accumulate}.compute();
}

// The same for each of `count` matrices. The rows of b and c are whole vectors.
inline void multiply(const Matrices& a, const Matrices& b, const Matrices& c, Index count,
                     Index rows, Index depth, Index columns, bool accumulate) {
  for (Index i = 0; i < count; i++) {
    multiply(a.view(i), b.view(i), c.view(i).in_vectors(), rows, depth, columns, accumulate);
  }
}
