// Operations that keep each channel to itself, a line of the output at a time.
#pragma once

#include "band.h"
#include "threads.h"

// For one vector of channels: where the window's lines start, and the steps along them.
template <int kSize>
struct Window {
  float *lines[kSize], *gradients[kSize];
  Index across, step;  // between the window's columns, and between its places

  INLINE Vector value(int tap, Index place) const {
    return load(lines[tap / kSize] + at(tap, place));
  }
  INLINE float* gradient(int tap, Index place) const {
    return gradients[tap / kSize] + at(tap, place);
  }
  INLINE Index at(int tap, Index place) const { return place * step + tap % kSize * across; }
};

// The same vector of channels in a line of the output, or of its gradient.
struct Line {
  float* first;
  Index places, pitch;

  INLINE float* at(Index place) const { return first + place * pitch; }
};

struct Identity {
  static constexpr int kSize = 1, kWeights = 0;

  static INLINE Vector forward(const Window<kSize>& in, Index place, const Vector*) {
    return in.value(0, place);
  }
  static INLINE void backward(Window<kSize> in, Line dy, const Vector*, Vector*) {
    for (Index place = 0; place < dy.places; place++)
      store(in.gradient(0, place), load(dy.at(place)));
  }
};

struct Depthwise {
  static constexpr int kSize = 3, kWeights = 9;

  static INLINE Vector forward(const Window<kSize>& in, Index place, const Vector* weights) {
    Vector sum{};
    UNROLL for (int tap = 0; tap < kWeights; tap++) sum += in.value(tap, place) * weights[tap];
    return sum;
  }
  static INLINE void backward(Window<kSize> in, Line dy, const Vector* weights, Vector* d_weights) {
    UNROLL for (int tap = 0; tap < kWeights; tap += kSize) {
      if (in.across == in.step) {
        sliding(in, tap, dy, weights + tap, d_weights + tap);
      } else {
        by_tap(in, tap, dy, weights + tap, d_weights + tap);
      }
    }
  }

 private:
  // These take one line of the window, which starts at `tap`, so that all fits in registers.
  static INLINE void by_tap(const Window<kSize>& in, int tap, Line dy, const Vector* weights,
                            Vector* d_weights) {
    for (Index place = 0; place < dy.places; place++) {
      const Vector d = load(dy.at(place));
      UNROLL for (int j = 0; j < kSize; j++) {
        d_weights[j] += in.value(tap + j, place) * d;
        add_to(in.gradient(tap + j, place), weights[j] * d);
      }
    }
  }

  // Where neighbouring places share pixels, each pixel is visited once.
  static INLINE void sliding(const Window<kSize>& in, int tap, Line dy, const Vector* weights,
                             Vector* d_weights) {
    Vector recent[kSize] = {};
    for (Index pixel = 0; pixel < dy.places + kSize - 1; pixel++) {
      recent[2] = recent[1], recent[1] = recent[0];
      recent[0] = pixel < dy.places ? load(dy.at(pixel)) : Vector{};
      const Vector value = in.value(tap, pixel);
      Vector gradient = load(in.gradient(tap, pixel));
      UNROLL for (int j = 0; j < kSize; j++) {
        d_weights[j] += value * recent[j], gradient += weights[j] * recent[j];
      }
      store(in.gradient(tap, pixel), gradient);
    }
  }
};

// As in pooling.py: along the lines first, a tie goes to the first, and a NaN wins.
struct MaxPool {
  static constexpr int kSize = 2, kWeights = 0;

  static INLINE Vector choose(Vector first, Vector second, Vector if_first, Vector otherwise) {
    return first >= second ? if_first : first != first ? if_first : otherwise;
  }
  static INLINE Vector larger(Vector first, Vector second) {
    return choose(first, second, first, second);
  }
  static INLINE Vector of_line(const Window<kSize>& in, int line, Index place) {
    return larger(in.value(2 * line, place), in.value(2 * line + 1, place));
  }

  static INLINE Vector forward(const Window<kSize>& in, Index place, const Vector*) {
    return larger(of_line(in, 0, place), of_line(in, 1, place));
  }
  static INLINE void backward(Window<kSize> in, Line dy, const Vector*, Vector*) {
    for (Index place = 0; place < dy.places; place++) {
      const Vector upper = of_line(in, 0, place), lower = of_line(in, 1, place), none{};
      const Vector d = load(dy.at(place));
      const Vector shares[] = {choose(upper, lower, d, none), choose(upper, lower, none, d)};
      UNROLL for (int line = 0; line < 2; line++) {
        const Vector first = in.value(2 * line, place), second = in.value(2 * line + 1, place);
        store(in.gradient(2 * line, place), choose(first, second, shares[line], none));
        store(in.gradient(2 * line + 1, place), choose(first, second, none, shares[line]));
      }
    }
  }
};

template <class Operation>
class Channelwise {
 public:
  explicit Channelwise(const Layer& layer)
      : layer_(layer), parts_(std::min<Index>(layer.images, 32)), channels_(layer.in.channels) {}

  void forward(const Team& pool) const {
    const Index width = layer_.out.width, pitch = layer_.out.pitch();
    for_each_line(pool, false, [&](Index, const Band& band, const Rows& rows, float* line) {
      for_each_vector(band, rows, [&](Index c, Window<kSize> window, const Vector* weights) {
        const Line y{line + c, width, pitch};
        for (Index place = 0; place < y.places; place++) {
          store(y.at(place), Operation::forward(window, place, weights));
        }
      });
      layer_.write_output(rows.image, rows.first, line);
    });
  }

  void backward(const Team& pool) const {
    const Index width = layer_.out.width, pitch = layer_.out.pitch();
    const SumOfParts d_kernel(layer_.d_kernel, kWeights * channels_, parts_);
    for (Index part = 0; layer_.d_kernel && part < parts_; part++) {
      std::fill_n(d_kernel.part(part), kWeights * channels_, 0.f);
    }
    for_each_line(pool, true, [&](Index part, const Band& band, const Rows& rows, float* line) {
      layer_.read_output_gradient(rows.image, rows.first, line);
      for_each_vector(band, rows, [&](Index c, const Window<kSize>& window, const Vector* weights) {
        Vector d_weights[kSize * kSize] = {};
        Operation::backward(window, Line{line + c, width, pitch}, weights, d_weights);
        if (!layer_.d_kernel) return;
        UNROLL for (int tap = 0; tap < kWeights; tap++) {
          add_to(d_kernel.part(part) + tap * channels_ + c, d_weights[tap], channels_ - c);
        }
      });
      if (layer_.dx) band.retire(rows);
    });
    d_kernel.add_up(pool);
  }

 private:
  static constexpr int kSize = Operation::kSize, kWeights = Operation::kWeights;

  template <class Visit>
  void for_each_line(const Team& pool, bool with_gradient, Visit visit) const {
    const Band plan(layer_, Places::of(layer_.down, layer_.out.height),
                    Places::of(layer_.across, layer_.out.width), 1, with_gradient);
    pool.for_each(parts_, [&](Index part) {
      const Scratch memory(plan.floats()), line(layer_.out.width * layer_.out.pitch());
      const Band band = plan.at(memory);
      const Index end = layer_.images * (part + 1) / parts_;
      for (Index image = layer_.images * part / parts_; image < end; image++) {
        for (Index row = 0; row < layer_.out.height; row++) {
          const Rows rows{image, row, row + 1};
          band.advance(rows);
          visit(part, band, rows, line);
        }
      }
    });
  }

  template <class Visit>
  INLINE void for_each_vector(const Band& band, const Rows& rows, Visit visit) const {
    const Index pitch = layer_.in.pitch();
    Window<kSize> window{{}, {}, layer_.across.dilation * pitch, layer_.across.stride * pitch};
    UNROLL for (int i = 0; i < kSize; i++) {
      const Index number = rows.first * layer_.down.stride + i * layer_.down.dilation;
      window.lines[i] = band.line(number), window.gradients[i] = band.gradient(number);
    }
    for (Index c = 0; c < channels_; c += kLanes) {
      Vector weights[kSize * kSize];
      UNROLL for (int tap = 0; tap < kWeights; tap++) {
        weights[tap] = load(layer_.kernel + tap * channels_ + c, channels_ - c);
      }
      visit(c, window, weights);
      UNROLL for (int i = 0; i < kSize; i++) window.lines[i] += kLanes,
          window.gradients[i] += kLanes;
    }
  }

  const Layer& layer_;
  Index parts_, channels_;
};
