// A kernel cut into panels, in the form in which a scheme multiplies by it.
//
// The kernel is [taps, depth, features]. A panel is a block of it, with the scheme's positions in
// the place of the taps.
#pragma once

#include "products.h"

// `size` entries from `start` on.
struct Range {
  Index start, size;
};

template <class Scheme>
struct Panels {
  Index depth, features;            // of the kernel
  Index most_depth, most_features;  // of a panel, in whole vectors

  Index down() const { return divide_up(depth, most_depth); }
  Index across() const { return divide_up(features, most_features); }
  Range depths(Index i) const {
    return {i * most_depth, std::min(most_depth, depth - i * most_depth)};
  }
  Range columns(Index j) const {
    return {j * most_features, std::min(most_features, features - j * most_features)};
  }
  Index floats() const { return Scheme::kPositions * stride(); }  // of one panel

  Matrices upright(float* memory) const { return {memory, stride(), most_features}; }
  Matrices turned(float* memory) const { return {memory, stride(), most_depth}; }

  void pack(const float* kernel, Index i, Index j, float* memory) const {
    const Matrices panel = upright(memory);
    const Index tap_size = depth * features, ahead = most_depth * features;
    for_each_vector(i, j, panel, [&](float* entry, Index at, Index left) {
      Vector taps[Scheme::kTaps];
      UNROLL for (int tap = 0; tap < Scheme::kTaps; tap++) {
        __builtin_prefetch(kernel + tap * tap_size + at + ahead, 0, 2);
        taps[tap] = load(kernel + tap * tap_size + at, left);
      }
      Scheme::spread(taps, entry, panel.stride);
    });
  }

  // [positions, features, depth], for the input's gradient.
  void pack_turned(const float* kernel, Index i, Index j, float* memory) const {
    const Matrices panel = turned(memory);
    const Range rows = depths(i), outputs = columns(j);
    for (Index k = 0; k < rows.size; k += kLanes) {
      for (Index n = 0; n < outputs.size; n += kLanes) {
        Vector taps[kLanes][Scheme::kTaps];
        for (int tap = 0; tap < Scheme::kTaps; tap++) {
          const float* from =
              kernel + (tap * depth + rows.start + k) * features + outputs.start + n;
          Vector block[kLanes];
          UNROLL for (Index lane = 0; lane < kLanes; lane++) {
            __builtin_prefetch(from + lane * features + most_features, 0, 2);
            block[lane] =
                k + lane < rows.size ? load(from + lane * features, outputs.size - n) : Vector{};
          }
          transpose(block);
          UNROLL for (Index lane = 0; lane < kLanes; lane++) taps[lane][tap] = block[lane];
        }
        for (Index lane = 0; lane < kLanes; lane++) {
          Scheme::spread(taps[lane], panel.at(0, n + lane, k), panel.stride);
        }
      }
    }
  }

  // The transpose of `pack`.
  void unpack_gradient(float* memory, Index i, Index j, float* d_kernel) const {
    const Matrices panel = upright(memory);
    const Index tap_size = depth * features, ahead = most_features;
    for_each_vector(i, j, panel, [&](float* entry, Index at, Index left) {
      Vector taps[Scheme::kTaps];
      Scheme::collect(entry, panel.stride, taps);
      UNROLL for (int tap = 0; tap < Scheme::kTaps; tap++) {
        __builtin_prefetch(d_kernel + tap * tap_size + at + ahead, 1, 2);
        store(d_kernel + tap * tap_size + at, taps[tap], left);
      }
    });
  }

 private:
  Index stride() const { return pitch_for(most_depth * most_features); }

  template <class Visit>
  INLINE void for_each_vector(Index i, Index j, const Matrices& panel, Visit visit) const {
    const Range rows = depths(i), outputs = columns(j);
    for (Index k = 0; k < rows.size; k++) {
      const Index start = (rows.start + k) * features + outputs.start;
      for (Index n = 0; n < outputs.size; n += kLanes)
        visit(panel.at(0, k) + n, start + n, outputs.size - n);
    }
  }
};
