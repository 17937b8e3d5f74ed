// A kernel cut into panels, in the form in which a scheme multiplies by it.
//
// A panel has some of the kernel's channels and features. Either it has some of the taps, one below
// the other, or the scheme transforms all `kTaps` of them into a matrix for each of its positions.
#pragma once

#include "products.h"

// `size` entries from `start` on.
struct Range {
  Index start, size;
};

// `total` entries in pieces of `most`.
struct Cut {
  Index total, most;

  // Into the fewest pieces of up to `limit`, as equal as they can be.
  static Cut evenly(Index total, Index limit) {
    return {total, divide_up(total, divide_up(total, limit))};
  }

  // The same in whole vectors. Several pieces start at whole lines of the cache too.
  static Cut in_vectors(Index total, Index limit) {
    return {total, round_up(evenly(total, limit).most, total > limit ? 16 : kLanes)};
  }

  Index count() const { return divide_up(total, most); }
  Range operator[](Index i) const { return {i * most, std::min(most, total - i * most)}; }
};

// The part of the kernel that one panel holds.
struct Block {
  Range taps, channels, features;
  Index offset;  // of the panel among all
};

template <class Scheme>
struct Panels {
  Cut taps, channels, features;

  Index count() const { return channels.count() * taps.count() * features.count(); }
  Index floats() const { return Scheme::kPositions * stride(); }  // of one panel
  Index all_floats() const { return count() * floats(); }

  Block block(Index number) const {
    const Index row = number / features.count();
    return {taps[row % taps.count()], channels[row / taps.count()],
            features[number % features.count()], number * floats()};
  }

  // [positions, taps and channels, features]
  Matrices upright(float* memory) const { return {memory, stride(), features.most}; }
  // [positions, features, taps and channels], where each tap starts a new vector.
  Matrices turned(float* memory) const { return {memory, stride(), taps.most * channels.most}; }

  void pack(const float* kernel, const Block& block, float* memory) const {
    const Matrices panel = upright(memory);
    const Index size = tap_size(), ahead = kRowsAhead * features.total;
    for_each_vector(block, panel, [&](float* entry, Index at, Index left) LAMBDA {
      Vector values[Scheme::kTaps];
      UNROLL for (int tap = 0; tap < Scheme::kTaps; tap++) {
        __builtin_prefetch(kernel + tap * size + at + ahead, 0, 2);
        values[tap] = load(kernel + tap * size + at, left);
      }
      Scheme::spread(values, entry, panel.stride);
    });
  }

  void pack_turned(const float* kernel, const Block& block, float* memory) const {
    const Matrices panel = turned(memory);
    const Index pitch = features.total, size = tap_size();
    for (Index t = 0, column = 0; t < block.taps.size; t++) {
      for (Index c = 0; c < block.channels.size; c += kLanes, column += kLanes) {
        for (Index f = 0; f < block.features.size; f += kLanes) {
          Vector values[kLanes][Scheme::kTaps];
          for (int tap = 0; tap < Scheme::kTaps; tap++) {
            const float* const from = kernel + tap * size + start(block, t, c) + f;
            Vector square[kLanes];
            UNROLL for (Index lane = 0; lane < kLanes; lane++) {
              __builtin_prefetch(from + (lane + kLanes) * pitch, 0, 2);
              const bool real = c + lane < block.channels.size;
              square[lane] = real ? load(from + lane * pitch, block.features.size - f) : Vector{};
            }
            transpose(square);
            UNROLL for (Index lane = 0; lane < kLanes; lane++) values[lane][tap] = square[lane];
          }
          for (Index lane = 0; lane < kLanes; lane++) {
            Scheme::spread(values[lane], panel.at(0, f + lane, column), panel.stride);
          }
        }
      }
    }
  }

  // The transpose of `pack`.
  void unpack_gradient(float* memory, const Block& block, float* d_kernel) const {
    const Matrices panel = upright(memory);
    const Index size = tap_size(), ahead = kRowsAhead * features.total;
    for_each_vector(block, panel, [&](float* entry, Index at, Index left) LAMBDA {
      Vector values[Scheme::kTaps];
      Scheme::collect(entry, panel.stride, values);
      UNROLL for (int tap = 0; tap < Scheme::kTaps; tap++) {
        __builtin_prefetch(d_kernel + tap * size + at + ahead, 1, 2);
        store(d_kernel + tap * size + at, values[tap], left);
      }
    });
  }

 private:
  static constexpr Index kRowsAhead = 4;  // of the kernel, that are prefetched

  Index stride() const { return pitch_for(taps.most * channels.most * features.most); }
  Index tap_size() const { return channels.total * features.total; }

  // Where in the kernel the block's row for one of its taps and channels starts.
  Index start(const Block& block, Index tap, Index channel) const {
    return (block.taps.start + tap) * tap_size() +
           (block.channels.start + channel) * features.total + block.features.start;
  }

  template <class Visit>
  INLINE void for_each_vector(const Block& block, const Matrices& panel, Visit visit) const {
    const Index width = block.features.size;
    for (Index t = 0, row = 0; t < block.taps.size; t++) {
      for (Index c = 0; c < block.channels.size; c++, row++) {
        float* const entries = panel.at(0, row);
        const Index at = start(block, t, c);
        for (Index f = 0; f < width; f += kLanes) visit(entries + f, at + f, width - f);
      }
    }
  }
};
