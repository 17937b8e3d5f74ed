// Winograd's F(4x4, 3x3) and F(4x4, 5x5) as schemes for `Convolution`. They need a quarter and a
// sixth of the multiplications.
//
// With d a 6x6 or 8x8 tile of the input and g the kernel, a 4x4 tile of the output is
// A' [(G g G') * (B' d B)] A, after Lavin and Gray, "Fast Algorithms for Convolutional Neural
// Networks". Summed over channels, that is one matrix product for each position in d. The
// backward pass is the exact transpose, so both gradients share one transform of dy.
#pragma once

#include "chunk.h"
#include "interpolation.h"
#include "threads.h"

template <int kSize>
struct Winograd {
  static constexpr int kTile = 4, kSpan = kTile + kSize - 1;
  static constexpr int kTaps = kSize * kSize, kPositions = kSpan * kSpan;
  static constexpr bool kUsesBand = true, kGathers = true;
  using Products = GatheredProducts<kPositions>;

  // With one channel or fewer pixels, the transforms cost more than they save.
  static bool suits(const Layer& layer) {
    auto plain = [](const Axis& a) { return a.size == kSize && a.stride == 1 && a.dilation == 1; };
    return plain(layer.down) && plain(layer.across) && layer.in.channels >= 2 &&
           std::min(layer.out.height, layer.out.width) >= 3;
  }

  const Layer& layer;
  Places down{divide_up(layer.out.height, kTile), kTile, kSpan};
  Places across{divide_up(layer.out.width, kTile), kTile, kSpan};

  Cut taps() const { return {1, 1}; }
  Index gathered_pitch() const {
    return tiles_share_vectors() ? layer.in.channels : layer.in.pitch();
  }
  Band band(Index rows, bool with_gradient) const {
    return {layer, down, across, rows, with_gradient};
  }

  static INLINE void spread(const Vector* taps, float* to, Index stride) {
    both_ways<Kernel>(
        [&](int i, int j) { return taps[kSize * i + j]; },
        [&](int i, int j, Vector value) { Writer{to, stride}(i, j, value * scale(i, j)); });
  }

  static INLINE void collect(const float* from, Index stride, Vector* taps) {
    both_ways<Transposed<Kernel>>(
        [&](int i, int j) { return Reader{from, stride}(i, j) * scale(i, j); },
        [&](int i, int j, Vector value) { taps[kSize * i + j] = value; });
  }

  void gather_input(const Band& band, const Rows& rows, const Matrices& inputs) const {
    const Index pitch = layer.in.pitch();
    band.advance(rows);
    if (tiles_share_vectors()) return gather_few_channels(band, rows, inputs);
    for (Index row = rows.first; row < rows.last; row++) {
      const float* lines[kSpan];
      for (int i = 0; i < kSpan; i++) lines[i] = band.line(row * kTile + i);
      for_each_tile(inputs, row - rows.first, layer.in, [&](float* tile, Index stride, Index at) {
        both_ways<Input>([&](int i, int j) { return load(lines[i] + at + j * pitch); },
                         Writer{tile, stride});
      });
    }
  }

  void scatter_output(const Rows& rows, const Matrices& outputs) const {
    const Index pitch = layer.out.pitch(), length = output_length();
    const Scratch scratch(kTile * length);
    float* const lines = scratch;
    for (Index row = rows.first; row < rows.last; row++) {
      for_each_tile(outputs, row - rows.first, layer.out, [&](float* tile, Index stride, Index at) {
        both_ways<Transposed<Output>>(Reader{tile, stride}, [&](int i, int j, Vector value) {
          store(lines + i * length + at + j * pitch, value);
        });
      });
      for (Index i = 0; i < real_lines(row); i++) {
        layer.write_output(rows.image, row * kTile + i, lines + i * length);
      }
    }
  }

  void gather_output_gradient(const Rows& rows, const Matrices& d_outputs) const {
    const Index pitch = layer.out.pitch(), length = output_length();
    const Scratch scratch(kTile * length);
    float* const lines = scratch;
    for (Index row = rows.first; row < rows.last; row++) {
      for (Index i = 0; i < kTile; i++) {
        float* const line = lines + i * length;
        const bool real = i < real_lines(row);
        if (real) layer.read_output_gradient(rows.image, row * kTile + i, line);
        std::fill(line + real * layer.out.width * pitch, line + length, 0.f);
      }
      for_each_tile(d_outputs, row - rows.first, layer.out,
                    [&](float* tile, Index stride, Index at) {
                      both_ways<Output>(
                          [&](int i, int j) { return load(lines + i * length + at + j * pitch); },
                          Writer{tile, stride});
                    });
    }
  }

  void scatter_input_gradient(const Band& band, const Rows& rows, const Matrices&,
                              const Matrices& d_inputs) const {
    const Index pitch = layer.in.pitch();
    for (Index row = rows.first; row < rows.last; row++) {
      float* lines[kSpan];
      for (int i = 0; i < kSpan; i++) lines[i] = band.gradient(row * kTile + i);
      for_each_tile(d_inputs, row - rows.first, layer.in, [&](float* tile, Index stride, Index at) {
        both_ways<Transposed<Input>>(Reader{tile, stride}, [&](int i, int j, Vector value) {
          add_to(lines[i] + at + j * pitch, value);
        });
      });
    }
    band.retire(rows);
  }

 private:
  using Input = Numerators<kSpan>;
  using Kernel = Evaluation<kSize, kSpan>;
  using Output = Evaluation<kTile, kSpan>;

  static INLINE float scale(int i, int j) {
    return Kernel::kPoints.scales[i] * Kernel::kPoints.scales[j];
  }

  // These step through a tile's positions, in the order in which `both_ways` reads or writes.
  struct Reader {
    const float* tile;
    Index stride;
    INLINE Vector operator()(int i, int j) const { return load(tile + (kSpan * i + j) * stride); }
  };
  struct Writer {
    float* tile;
    Index stride;
    INLINE void operator()(int i, int j, Vector value) const {
      store(tile + (kSpan * i + j) * stride, value);
    }
  };

  bool tiles_share_vectors() const {
    return 2 * layer.in.channels < kLanes && across.count * layer.in.channels >= kLanes;
  }

  // Each line is dealt out into `kTile` strips, by a pixel's place in its tile. A vector of a strip
  // then holds the same position of several tiles, which are transformed at once.
  void gather_few_channels(const Band& band, const Rows& rows, const Matrices& inputs) const {
    const Index channels = layer.in.channels, pitch = layer.in.pitch();
    const Index floats = across.count * channels, length = pitch_for(floats + kLanes);
    const Index lines = (rows.last - rows.first) * kTile + kSize - 1;
    const Index pixels = across.count * kTile + kSize - 1;
    const Scratch scratch(lines * kTile * length);
    const Matrices strips{scratch, kTile * length, length};
    for (Index line = 0; line < lines; line++) {
      const float* const from = band.line(rows.first * kTile + line);
      for (Index phase = 0; phase < kTile; phase++) {
        float* to = strips.at(line, phase);  // Each pixel overwrites the spare lanes of the last.
        for (Index pixel = phase; pixel < pixels; pixel += kTile, to += channels) {
          store(to, load(from + pixel * pitch));
        }
      }
    }
    for (Index row = 0; row < rows.last - rows.first; row++) {
      for (Index next = 0; next < floats; next += kLanes) {
        const Index at = std::min(next, floats - kLanes);  // The last one overlaps, to stay inside.
        both_ways<Input>(
            [&](int i, int j) {
              return load(strips.at(row * kTile + i, j % kTile, at + j / kTile * channels));
            },
            Writer{inputs.at(0, row * across.count) + at, inputs.stride});
      }
    }
  }

  Index output_length() const { return pitch_for(across.count * kTile * layer.out.pitch()); }
  Index real_lines(Index row) const {
    return std::min<Index>(kTile, layer.out.height - row * kTile);
  }

  // `visit` gets a vector of a tile's first position, and where in a line that tile starts.
  template <class Visit>
  INLINE void for_each_tile(const Matrices& matrices, Index row, const Shape& shape,
                            Visit visit) const {
    const Index places = across.count, channels = shape.channels, pitch = shape.pitch();
    const Index stride = matrices.stride;
    for (Index place = 0; place < places; place++) {
      float* const tile = matrices.at(0, row * places + place);
      for (Index c = 0; c < channels; c += kLanes)
        visit(tile + c, stride, place * kTile * pitch + c);
    }
  }
};
