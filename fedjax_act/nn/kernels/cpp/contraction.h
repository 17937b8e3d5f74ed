// Products of matrices of any size and layout, as they lie in XLA's arrays.
//
// The order in which an entry's terms are added follows from the shapes alone. So the result does
// not depend on how the rows and columns are shared among threads.
#pragma once

#include "products.h"
#include "threads.h"

// The size of a piece, if `total` is cut into the fewest of about `most`, in whole `unit`s.
constexpr Index even_piece(Index total, Index most, Index unit) {
  return round_up(divide_up(total, divide_up(total, most)), unit);
}

// c = a b. The columns of c are adjacent, and so are either the rows or the columns of b.
struct Contraction {
  Matrices a, b, c;
  Index rows, depth, columns;

  Contraction part(Index row, Index most_rows, Index column, Index most_columns) const {
    return {a.from(row, 0),
            b.from(0, column),
            c.from(row, column),
            std::min(most_rows, rows - row),
            depth,
            std::min(most_columns, columns - column)};
  }
};

// Copies b into panels that stay in the cache, while bands of a pass by.
struct ByPanels : Contraction {
  static constexpr Index kStrip = kLanes == 16 ? 64 : 16;  // the width of `multiply`'s tile
  static constexpr Index kBand = 48, kPanelDepth = 192, kPanelWidth = 384;

  void compute() const {
    const Index width = even_piece(columns, kPanelWidth, kStrip);
    const Index most_terms = even_piece(depth, kPanelDepth, 1);
    const Scratch panel(most_terms * width), band(most_terms * kBand);
    for (Index n = 0; n < columns; n += width) {
      const ByPanels piece{part(0, rows, n, width)};
      for (Index k = 0; k < depth; k += most_terms) {
        piece.add_terms(k, std::min(most_terms, depth - k), panel, band);
      }
    }
  }

 private:
  void add_terms(Index k, Index terms, float* panel, float* band) const {
    const Matrices strips{panel, terms * kStrip, kStrip};
    b.step == 1 ? pack(b.from(k, 0), terms, strips) : pack_turned(b.from(k, 0), terms, strips);
    // At such a distance, the terms of a transposed matrix compete for a few sets of the cache.
    const bool crowded = a.pitch == 1 && a.step % 512 == 0;
    for (Index m = 0; m < rows; m += kBand) {
      const Index height = std::min(kBand, rows - m);
      const Matrices left = crowded ? copied(a.from(m, k), height, terms, band) : a.from(m, k);
      for (Index n = 0; n < columns; n += kStrip) {
        multiply_strip(left, {strips.at(n / kStrip, 0), 0, kStrip}, c.from(m, n), height, terms,
                       std::min(kStrip, columns - n), k > 0);
      }
    }
  }

  void pack(const Matrices& from, Index terms, const Matrices& strips) const {
    for (Index k = 0; k < terms; k++) {
      for (Index n = 0; n < columns; n += kLanes) {
        __builtin_prefetch(from.at(0, k + 8) + n);
        store(strips.at(n / kStrip, k) + n % kStrip, load(from.at(0, k) + n, columns - n));
      }
    }
  }

  void pack_turned(const Matrices& from, Index terms, const Matrices& strips) const {
    for (Index n = 0; n < columns; n += kLanes) {
      for (Index k = 0; k < terms; k += kLanes) {
        Vector block[kLanes];
        UNROLL for (Index lane = 0; lane < kLanes; lane++) {
          block[lane] = n + lane < columns ? load(from.at(0, k, n + lane), terms - k) : Vector{};
        }
        transpose(block);
        UNROLL for (Index lane = 0; lane < kLanes; lane++) {
          if (k + lane < terms) store(strips.at(n / kStrip, k + lane) + n % kStrip, block[lane]);
        }
      }
    }
  }

  static Matrices copied(const Matrices& from, Index height, Index terms, float* memory) {
    const Matrices band{memory, 0, 1, kBand};
    for (Index k = 0; k < terms; k++) {
      for (Index m = 0; m < height; m += kLanes) {
        store(band.at(0, m, k), load(from.at(0, m, k), height - m));
      }
    }
    return band;
  }

  // Like `multiply`, but the rows of `out` need not be whole vectors.
  static void multiply_strip(const Matrices& left, const Matrices& right, const Matrices& out,
                             Index height, Index terms, Index width, bool accumulate) {
    if (width % kLanes == 0) return multiply(left, right, out, 1, height, terms, width, accumulate);
    float memory[kBand * kStrip];
    const Matrices padded{memory, 0, kStrip};
    multiply(left, right, padded, 1, height, terms, round_up(width, kLanes), false);
    for (Index m = 0; m < height; m++) {
      for (Index n = 0; n < width; n += kLanes) {
        float* const to = out.at(0, m) + n;
        const Vector sum = load(padded.at(0, m) + n);
        store(to, accumulate ? load(to, width - n) + sum : sum, width - n);
      }
    }
  }
};

// A few rows do not repay a copy of b. It is then read once, in the order in which it lies.
constexpr Index kFewRows = 32;

// For a few rows, where the columns of b are adjacent. A piece of b waits in the registers while
// each row's sums are updated.
struct ByRowsOfB : Contraction {
  void compute() const {
    const Index width = even_piece(columns, kMostSums / rows, kVectors * kLanes);
    const Scratch memory(rows * pitch_for(width));
    const Matrices sums{memory, 0, pitch_for(width)};
    for (Index n = 0; n < columns; n += width) {
      const ByRowsOfB piece{part(0, rows, n, width)};
      std::fill_n(sums.data, rows * sums.pitch, 0.0f);
      Index k = 0;
      for (; k + kTerms <= depth; k += kTerms) piece.add_terms<kTerms>(k, sums);
      for (; k < depth; k++) piece.add_terms<1>(k, sums);
      for (Index m = 0; m < rows; m++) std::copy_n(sums.at(0, m), piece.columns, piece.c.at(0, m));
    }
  }

 private:
  static constexpr int kTerms = kLanes == 8 ? 4 : 8, kVectors = 3;
  static constexpr Index kMostSums = 5120;  // They stay in the nearest cache.

  template <int kCount>
  INLINE void add_terms(Index k, const Matrices sums) const {
    const Index height = rows, width = columns, pitch = b.pitch;
    const float* const right = b.at(0, k);
    float factors[kFewRows][kCount];
    for (Index m = 0; m < height; m++) {
      UNROLL for (int term = 0; term < kCount; term++) factors[m][term] = *a.at(0, m, k + term);
    }
    Index n = 0;
    for (; n + kVectors * kLanes <= width; n += kVectors * kLanes) {
      tile<kCount, kVectors>(factors, height, right + n, pitch, sums.from(0, n), kVectors * kLanes);
    }
    for (; n < width; n += kLanes) {
      tile<kCount, 1>(factors, height, right + n, pitch, sums.from(0, n), width - n);
    }
  }

  template <int kCount, int kWidth>
  static INLINE void tile(const float (*factors)[kCount], Index height, const float* right,
                          Index pitch, const Matrices sums, Index left) {
    Vector lines[kCount][kWidth];
    UNROLL for (int term = 0; term < kCount; term++) {
      UNROLL for (int v = 0; v < kWidth; v++) {
        const float* const from = right + term * pitch + v * kLanes;
        lines[term][v] = in_register(load(from, left - v * kLanes));
        if (v * kLanes % 16 == 0) __builtin_prefetch(from + 8 * pitch, 0, 2);
      }
    }
    for (Index m = 0; m < height; m++) {
      float* const to = sums.at(0, m);
      Vector sum[kWidth];
      UNROLL for (int v = 0; v < kWidth; v++) sum[v] = load(to + v * kLanes);
      UNROLL for (int term = 0; term < kCount; term++) {
        UNROLL for (int v = 0; v < kWidth; v++) sum[v] += factors[m][term] * lines[term][v];
      }
      UNROLL for (int v = 0; v < kWidth; v++) store(to + v * kLanes, sum[v]);
    }
  }
};

INLINE float sum_of_lanes(Vector value) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof(value));
  UNROLL for (Index part = 1; part < kLanes / 4; part++) parts[0] += parts[part];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// For a few rows, where the terms are adjacent in both a and b. They then fill the lanes.
struct ByColumnsOfB : Contraction {
  void compute() const {
    Index n = 0;
    for (; n + 3 <= columns; n += 3) tiles<4, 3>(0, n);
    for (; n < columns; n++) tiles<1, 1>(0, n);
  }

 private:
  template <int kRows, int kColumns>
  INLINE void tiles(Index m, Index n) const {
    // Two tiles of three rows keep the processor busier than one of four and one of two.
    for (; m + kRows <= rows && (kRows < 4 || rows - m != 6); m += kRows) {
      tile<kRows, kColumns>(m, n);
    }
    if constexpr (kRows > 1) tiles<kRows - 1, kColumns>(m, n);
  }

  template <int kRows, int kColumns>
  INLINE void tile(Index m, Index n) const {
    Vector sums[kRows][kColumns] = {};
    const Matrices left = a.from(m, 0), right = b.from(0, n).transposed();
    const Index ahead = (2 * kColumns + m / 3 % kColumns) * right.pitch, terms = depth;
    Index k = 0;
    for (; k + kLanes <= terms; k += kLanes) {
      __builtin_prefetch(right.data + ahead + k, 0, 2);
      add_terms(sums, left, right, k, kLanes);
    }
    if (k < terms) add_terms(sums, left, right, k, terms - k);
    UNROLL for (int i = 0; i < kRows; i++) {
      UNROLL for (int j = 0; j < kColumns; j++) c.at(0, m + i)[n + j] = sum_of_lanes(sums[i][j]);
    }
  }

  template <int kRows, int kColumns>
  static INLINE void add_terms(Vector (&sums)[kRows][kColumns], const Matrices& left,
                               const Matrices& right, Index k, Index count) {
    Vector lines[kColumns];
    UNROLL for (int j = 0; j < kColumns; j++) {
      lines[j] = in_register(load(right.at(0, j) + k, count));
    }
    UNROLL for (int i = 0; i < kRows; i++) {
      const Vector line = in_register(load(left.at(0, i) + k, count));
      UNROLL for (int j = 0; j < kColumns; j++) sums[i][j] += line * lines[j];
    }
  }
};

// An axis of a product. Its stride is 0 in an array that lacks it.
struct SharedAxis {
  Index size, in_a, in_b, in_c;
};

// One product for each place along the `outer` axes.
inline void contract(const Team& team, const Contraction& first,
                     const std::vector<SharedAxis>& outer) {
  constexpr Index kLeastTerms = 1 << 20;  // that repay waking a thread
  Index count = 1;
  for (const SharedAxis& axis : outer) count *= axis.size;
  const Index terms = count * first.rows * first.depth * first.columns;
  const Index threads = std::max<Index>(1, std::min(team.size, terms / kLeastTerms));

  const bool few_rows = first.rows <= kFewRows;
  const bool by_rows = few_rows && first.b.step == 1 && first.columns >= 4 * kLanes;
  const bool by_columns =
      few_rows && first.b.pitch == 1 && first.a.step == 1 && first.depth >= 8 * kLanes;
  // Such a b, like one head of attention, stays in the nearest cache as it is.
  const bool is_small = first.b.step == 1 && first.columns % kLanes == 0 &&
                        first.columns <= 4 * kLanes && first.depth <= 128;

  const Index cuts = divide_up(threads, count);
  const bool cuts_rows = first.rows > first.columns;
  // Each entry stays in a tile of the same shape, since a compiler may round each shape its own
  // way.
  const Index height = round_up(divide_up(first.rows, cuts_rows ? cuts : 1), ByPanels::kBand);
  const Index width =
      round_up(divide_up(first.columns, cuts_rows ? 1 : cuts), 3 * ByPanels::kStrip);
  const Index items = count * cuts;
  team.for_each(threads, [&](Index thread) {
    for (Index item = items * thread / threads; item < items * (thread + 1) / threads; item++) {
      const Index row = cuts_rows ? item % cuts * height : 0;
      const Index column = cuts_rows ? 0 : item % cuts * width;
      if (row >= first.rows || column >= first.columns) continue;
      Contraction piece = first.part(row, height, column, width);
      Index rest = item / cuts;
      for (auto axis = outer.rbegin(); axis != outer.rend(); rest /= axis->size, axis++) {
        const Index place = rest % axis->size;
        piece.a.data += place * axis->in_a;
        piece.b.data += place * axis->in_b;
        piece.c.data += place * axis->in_c;
      }
      if (by_rows) {
        ByRowsOfB{piece}.compute();
      } else if (by_columns) {
        ByColumnsOfB{piece}.compute();
      } else if (is_small) {
        multiply(piece.a, piece.b, piece.c, 1, piece.rows, piece.depth, piece.columns, false);
      } else {
        ByPanels{piece}.compute();
      }
    }
  });
}

inline bool is_all_zero(const float* values, Index count) {
  constexpr Index kPiece = 64;  // whose test the compiler turns into vectors
  for (Index start = 0; start < count; start += kPiece) {
    int others = 0;
    for (Index i = start; i < std::min(start + kPiece, count); i++) others += values[i] != 0;
    if (others) return false;
  }
  return true;
}

// Like `contract`, but it passes over the rows of a that are all 0, as a text's padding gives.
inline void contract_filled_rows(const Team& team, const Contraction& whole,
                                 const std::vector<SharedAxis>& outer) {
  constexpr Index kLeastSide = 64;  // of a product that repays copying its rows
  const auto [a, b, c, rows, depth, columns] = whole;
  if (!outer.empty() || a.step != 1 || std::min({rows, depth, columns}) < kLeastSide) {
    return contract(team, whole, outer);
  }
  std::vector<Index> filled;
  for (Index row = 0; row < rows; row++) {
    if (!is_all_zero(a.at(0, row), depth)) filled.push_back(row);
  }
  const Index count = filled.size();
  if (8 * count > 7 * rows) return contract(team, whole, outer);

  const Scratch left(count * depth + kLanes), result(count * columns + kLanes);
  for (Index i = 0; i < count; i++) std::copy_n(a.at(0, filled[i]), depth, left + i * depth);
  if (count) contract(team, {{left, 0, depth}, b, {result, 0, columns}, count, depth, columns}, {});
  for (Index row = 0, i = 0; row < rows; row++) {
    if (i < count && filled[i] == row) {
      std::copy_n(result + i++ * columns, columns, c.at(0, row));
    } else {
      std::fill_n(c.at(0, row), columns, 0.0f);
    }
  }
}
