// Winograd's F(4x4, 3x3) as a scheme for `Convolution`: a quarter of the multiplications.
//
// With d a 6x6 tile of the input and g the kernel, a 4x4 tile of the output is
// A' [(G g G') * (B' d B)] A, after Lavin and Gray, "Fast Algorithms for Convolutional Neural
// Networks". Summed over channels, that is one matrix product for each of the 36 positions. The
// backward pass is the exact transpose, so both gradients share one transform of dy.
#pragma once

#include "band.h"
#include "products.h"
#include "threads.h"

// The matrices come from interpolating at 0, 1, -1, 2, -2 and infinity.
namespace transforms {

struct Input {  // B'
  static constexpr int kFrom = 6, kTo = 6;
  static INLINE void apply(const Vector* d, Vector* to) {
    Vector even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1];
    Vector even2 = d[4] - d[2], odd2 = d[3] - d[1];
    to[0] = even2 + 4 * (d[0] - d[2]), to[5] = (d[5] - d[3]) - 4 * odd2;
    to[1] = even + odd, to[2] = even - odd;
    to[3] = even2 + 2 * odd2, to[4] = even2 - 2 * odd2;
  }
};

struct InputGradient {  // B
  static constexpr int kFrom = 6, kTo = 6;
  static INLINE void apply(const Vector* m, Vector* to) {
    Vector even = m[1] + m[2], odd = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
    to[0] = 4 * m[0], to[5] = m[5];
    to[1] = 4 * (m[5] - odd) - 2 * odd2, to[2] = -5 * m[0] - (even2 + 4 * even);
    to[3] = odd + 2 * odd2 - 5 * m[5], to[4] = m[0] + even + even2;
  }
};

struct Output {  // A'
  static constexpr int kFrom = 6, kTo = 4;
  static INLINE void apply(const Vector* m, Vector* to) {
    Vector even = m[1] + m[2], odd = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
    to[0] = m[0] + even + even2, to[1] = odd + 2 * odd2;
    to[2] = even + 4 * even2, to[3] = odd + 8 * odd2 + m[5];
  }
};

struct OutputGradient {  // A
  static constexpr int kFrom = 4, kTo = 6;
  static INLINE void apply(const Vector* y, Vector* to) {
    Vector even = y[0] + y[2], odd = y[1] + y[3], even2 = y[0] + 4 * y[2], odd2 = y[1] + 4 * y[3];
    to[0] = y[0], to[5] = y[3];
    to[1] = even + odd, to[2] = even - odd;
    to[3] = even2 + 2 * odd2, to[4] = even2 - 2 * odd2;
  }
};

struct Kernel {  // G
  static constexpr int kFrom = 3, kTo = 6;
  static INLINE void apply(const Vector* g, Vector* to) {
    Vector even = (g[0] + g[2]) * (-1.f / 6), even2 = g[0] * (1.f / 24) + g[2] * (1.f / 6);
    to[0] = g[0] * 0.25f, to[5] = g[2];
    to[1] = even - g[1] * (1.f / 6), to[2] = even + g[1] * (1.f / 6);
    to[3] = even2 + g[1] * (1.f / 12), to[4] = even2 - g[1] * (1.f / 12);
  }
};

struct KernelGradient {  // G'
  static constexpr int kFrom = 6, kTo = 3;
  static INLINE void apply(const Vector* m, Vector* to) {
    Vector even = (m[1] + m[2]) * (-1.f / 6), even2 = m[3] + m[4];
    to[0] = m[0] * 0.25f + even + even2 * (1.f / 24);
    to[1] = (m[2] - m[1]) * (1.f / 6) + (m[3] - m[4]) * (1.f / 12);
    to[2] = m[5] + even + even2 * (1.f / 6);
  }
};

// Down the columns of the tile that `read(row, column)` gives, then along its rows.
template <class Transform, class Read, class Write>
INLINE void both_ways(Read read, Write write) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  Vector halfway[kFrom][kTo], before[kFrom], after[kTo];
  UNROLL for (int j = 0; j < kFrom; j++) {
    UNROLL for (int i = 0; i < kFrom; i++) before[i] = read(i, j);
    Transform::apply(before, halfway[j]);
  }
  UNROLL for (int i = 0; i < kTo; i++) {
    UNROLL for (int j = 0; j < kFrom; j++) before[j] = halfway[j][i];
    Transform::apply(before, after);
    UNROLL for (int j = 0; j < kTo; j++) write(i, j, after[j]);
  }
}

}  // namespace transforms

struct Winograd {
  static constexpr int kTaps = 9, kPositions = 36, kTile = 4, kSpan = 6;
  static constexpr bool kUsesBand = true;

  // With fewer channels or pixels, the transforms cost more than they save.
  static bool suits(const Layer& layer) {
    auto plain = [](const Axis& a) { return a.size == 3 && a.stride == 1 && a.dilation == 1; };
    return plain(layer.down) && plain(layer.across) && layer.in.channels >= 8 &&
           std::min(layer.out.height, layer.out.width) >= 3;
  }

  const Layer& layer;
  Places down{divide_up(layer.out.height, kTile), kTile, kSpan};
  Places across{divide_up(layer.out.width, kTile), kTile, kSpan};
  Index depth = layer.in.channels, input_pitch = layer.in.pitch();

  static INLINE void spread(const Vector* taps, float* to, Index stride) {
    transforms::both_ways<transforms::Kernel>([&](int i, int j) { return taps[3 * i + j]; },
                                              Writer{to, stride});
  }

  static INLINE void collect(const float* from, Index stride, Vector* taps) {
    transforms::both_ways<transforms::KernelGradient>(
        Reader{from, stride}, [&](int i, int j, Vector value) { taps[3 * i + j] = value; });
  }

  void gather_input(const Band& band, const Rows& rows, const Matrices& inputs) const {
    const Index pitch = input_pitch;
    band.advance(rows);
    for (Index row = rows.first; row < rows.last; row++) {
      const float* lines[kSpan];
      for (int i = 0; i < kSpan; i++) lines[i] = band.line(row * kTile + i);
      for_each_tile(inputs, row - rows.first, layer.in, [&](float* tile, Index stride, Index at) {
        transforms::both_ways<transforms::Input>(
            [&](int i, int j) { return load(lines[i] + at + j * pitch); }, Writer{tile, stride});
      });
    }
  }

  void scatter_output(const Rows& rows, const Matrices& outputs) const {
    const Index pitch = layer.out.pitch(), length = output_length();
    const Scratch scratch(kTile * length);
    float* const lines = scratch;
    for (Index row = rows.first; row < rows.last; row++) {
      for_each_tile(outputs, row - rows.first, layer.out, [&](float* tile, Index stride, Index at) {
        transforms::both_ways<transforms::Output>(
            Reader{tile, stride},
            [&](int i, int j, Vector value) { store(lines + i * length + at + j * pitch, value); });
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
                      transforms::both_ways<transforms::OutputGradient>(
                          [&](int i, int j) { return load(lines + i * length + at + j * pitch); },
                          Writer{tile, stride});
                    });
    }
  }

  void scatter_input_gradient(const Band& band, const Rows& rows, const Matrices&,
                              const Matrices& d_inputs) const {
    const Index pitch = input_pitch;
    for (Index row = rows.first; row < rows.last; row++) {
      float* lines[kSpan];
      for (int i = 0; i < kSpan; i++) lines[i] = band.gradient(row * kTile + i);
      for_each_tile(d_inputs, row - rows.first, layer.in, [&](float* tile, Index stride, Index at) {
        transforms::both_ways<transforms::InputGradient>(
            Reader{tile, stride},
            [&](int i, int j, Vector value) { add_to(lines[i] + at + j * pitch, value); });
      });
    }
    band.retire(rows);
  }

 private:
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
