// Operations that keep each channel to itself, a line of the output at a time.
#pragma once

#include <vector>

#include "band.h"
#include "threads.h"

// One entry of the window, at the first place of a row.
struct Tap {
  float *value, *gradient;
  Index column;  // of the image, so it is negative in the padding before it
  Index weight;  // where in the kernel its weights start
};

// The window along one row of places. Its taps are in row-major order, without those of the lines
// above and below the image.
struct Window {
  const Layer& layer;
  std::vector<Tap> taps{};
  Index places = layer.out.width, channels = layer.in.channels, pitch = layer.in.pitch();
  Index step = layer.across.stride * pitch;  // between places, in a line of the input

  void move_to(const Band& band, Index row) {
    const Axis &down = layer.down, &across = layer.across;
    taps.clear();
    for (Index i = 0; i < down.size; i++) {
      const Index number = row * down.stride + i * down.dilation;
      if (!band.is_real(number)) continue;
      float *const values = band.line(number), *const gradients = band.gradient(number);
      for (Index j = 0; j < across.size; j++) {
        const Index pixel = j * across.dilation;
        taps.push_back({values + pixel * pitch, gradients + pixel * pitch, pixel - across.padding,
                        (i * across.size + j) * channels});
      }
    }
  }
};

struct Depthwise {
  static void forward(const Window& in, float* y) {
    if (in.taps.size() == 9) return sum_taps<9>(in, y);
    sum_places<8>(in, 0, y);
  }

  static void backward(const Window& in, const float* dy, float* d_kernel) {
    const Index size = in.layer.across.size;
    for (size_t line = 0; line < in.taps.size(); line += size) {
      spread_taps<3>(in, &in.taps[line], size, dy, d_kernel);
    }
  }

 private:
  // The weights of a small window stay in registers.
  template <int kTaps>
  static INLINE void sum_taps(const Window& in, float* y) {
    const Index step = in.step, pitch = in.pitch, end = in.places * pitch;
    const float* values[kTaps];
    UNROLL for (int t = 0; t < kTaps; t++) values[t] = in.taps[t].value;
    for (Index c = 0; c < in.channels; c += kLanes) {
      Vector weights[kTaps];
      UNROLL for (int t = 0; t < kTaps; t++) {
        weights[t] = load(in.layer.kernel + in.taps[t].weight + c, in.channels - c);
      }
      for (Index own = c, at = c; own < end; own += pitch, at += step) {
        Vector sum{};
        UNROLL for (int t = 0; t < kTaps; t++) sum += load(values[t] + at) * weights[t];
        store(y + own, sum);
      }
    }
  }

  // The sums of `kPlaces` places stay in registers. Fewer at a time finish the line.
  template <int kPlaces>
  static INLINE void sum_places(const Window& in, Index place, float* y) {
    const Index step = in.step, pitch = in.pitch, channels = in.channels;
    const float* const kernel = in.layer.kernel;
    for (; place + kPlaces <= in.places; place += kPlaces) {
      for (Index c = 0; c < channels; c += kLanes) {
        Vector sums[kPlaces] = {};
        for (const Tap& tap : in.taps) {
          const Vector weight = load(kernel + tap.weight + c, channels - c);
          const float* const values = tap.value + place * step + c;
          UNROLL for (int p = 0; p < kPlaces; p++) sums[p] += load(values + p * step) * weight;
        }
        UNROLL for (int p = 0; p < kPlaces; p++) store(y + (place + p) * pitch + c, sums[p]);
      }
    }
    if constexpr (kPlaces > 1) sum_places<kPlaces / 2>(in, place, y);
  }

  // Takes the `count` taps of one line of the window, `kTaps` at a time, which fit in registers.
  template <int kTaps>
  static INLINE void spread_taps(const Window& in, const Tap* taps, Index count, const float* dy,
                                 float* d_kernel) {
    const bool slides = in.layer.across.dilation == in.layer.across.stride;
    for (; count >= kTaps; count -= kTaps, taps += kTaps) {
      for (Index c = 0; c < in.channels; c += kLanes) {
        const Index left = in.channels - c;
        Vector weights[kTaps], d_weights[kTaps] = {};
        UNROLL for (int j = 0; j < kTaps; j++) {
          weights[j] = load(in.layer.kernel + taps[j].weight + c, left);
        }
        if (slides) {
          by_pixel(in, taps[0].value + c, taps[0].gradient + c, dy + c, weights, d_weights);
        } else {
          by_place(in, taps[0].value + c, taps[0].gradient + c, dy + c, weights, d_weights);
        }
        if (!d_kernel) continue;
        UNROLL for (int j = 0; j < kTaps; j++) {
          add_to(d_kernel + taps[j].weight + c, d_weights[j], left);
        }
      }
    }
    if constexpr (kTaps > 1) spread_taps<kTaps - 1>(in, taps, count, dy, d_kernel);
  }

  template <int kTaps>
  static INLINE void by_place(const Window& in, const float* values, float* gradients,
                              const float* dy, const Vector (&weights)[kTaps], Vector* d_weights) {
    const Index step = in.step, pitch = in.pitch, across = in.layer.across.dilation * pitch;
    for (Index left = in.places; left > 0; left--, values += step, gradients += step, dy += pitch) {
      const Vector d = load(dy);
      UNROLL for (int j = 0; j < kTaps; j++) {
        d_weights[j] += load(values + j * across) * d;
        add_to(gradients + j * across, weights[j] * d);
      }
    }
  }

  // Where neighbouring places share pixels, each pixel is visited once.
  template <int kTaps>
  static INLINE void by_pixel(const Window& in, const float* values, float* gradients,
                              const float* dy, const Vector (&weights)[kTaps], Vector* d_weights) {
    const Index step = in.step, pitch = in.pitch, places = in.places;
    Vector recent[kTaps] = {};
    for (Index pixel = 0; pixel < places + kTaps - 1; pixel++) {
      UNROLL for (int j = kTaps - 1; j > 0; j--) recent[j] = recent[j - 1];
      recent[0] = pixel < places ? load(dy + pixel * pitch) : Vector{};
      const Vector value = in_register(load(values + pixel * step));
      Vector gradient = load(gradients + pixel * step);
      UNROLL for (int j = 0; j < kTaps; j++) {
        d_weights[j] += value * recent[j], gradient += weights[j] * recent[j];
      }
      store(gradients + pixel * step, gradient);
    }
  }
};

// A tie goes to the first in row-major order, a NaN wins, and the padding takes no part.
// With `kWhole` taps, of which none meets the padding, the loops are unrolled. 0 allows any window.
template <int kWhole>
struct MaxPool {
  static bool suits(const Layer& layer) {
    auto inside = [](const Axis& axis, Index places, Index pixels) {
      return axis.padding == 0 && (places - 1) * axis.stride + axis.reach() <= pixels;
    };
    return layer.down.size * layer.across.size == kWhole &&
           inside(layer.down, layer.out.height, layer.in.height) &&
           inside(layer.across, layer.out.width, layer.in.width);
  }

  static void forward(const Window& in, float* y) {
    for_each_vector(in,
                    [&](Index own, auto for_each_tap) { store(y + own, largest(for_each_tap)); });
  }

  static void backward(const Window& in, const float* dy, float*) {
    for_each_vector(in, [&](Index own, auto for_each_tap) {
      const Vector best = largest(for_each_tap);
      Vector unclaimed = load(dy + own);
      for_each_tap([&](Vector value, float* gradient) {
        const Integers wins = (value == best) | (value != value);
        add_to(gradient, Vector(Integers(unclaimed) & wins));
        unclaimed = Vector(Integers(unclaimed) & ~wins);
      });
    });
  }

 private:
  template <class ForEachTap>
  static INLINE Vector largest(ForEachTap for_each_tap) {
    Vector best = broadcast(-__builtin_inff());
    Integers nan{};  // All bits set are a NaN.
    for_each_tap(
        [&](Vector value, float*) { best = value > best ? value : best, nan |= value != value; });
    return Vector(Integers(best) | nan);
  }

  // `visit` gets where a vector is in the output's line, and a loop over its window's pixels.
  template <class Visit>
  static INLINE void for_each_vector(const Window& in, Visit visit) {
    Tap whole[std::max(kWhole, 1)];  // A copy can stay in registers.
    UNROLL for (int t = 0; t < kWhole; t++) whole[t] = in.taps[t];
    const Tap* const taps = kWhole ? whole : in.taps.data();
    const Index count = kWhole ? kWhole : in.taps.size();
    const Index places = in.places, channels = in.channels, pitch = in.pitch, step = in.step;
    const Index stride = in.layer.across.stride, width = in.layer.in.width;
    for (Index place = 0; place < places; place++) {
      for (Index c = 0; c < channels; c += kLanes) {
        visit(place * pitch + c, [&](auto use) LAMBDA {
          _Pragma("GCC unroll 4") for (Index t = 0; t < count; t++) {
            const Index column = taps[t].column + place * stride, at = place * step + c;
            if (kWhole || (column >= 0 && column < width)) {
              use(load(taps[t].value + at), taps[t].gradient + at);
            }
          }
        });
      }
    }
  }
};

template <class Operation>
class Channelwise {
 public:
  explicit Channelwise(const Layer& layer)
      : layer_(layer), parts_(std::min<Index>(layer.images, 32)) {}

  void forward(const Team& pool) const {
    for_each_line(pool, false, [&](Index, const Band&, const Window& in, Rows rows, float* line) {
      Operation::forward(in, line);
      layer_.write_output(rows.image, rows.first, line);
    });
  }

  void backward(const Team& pool) const {
    const Index weights = layer_.down.size * layer_.across.size * layer_.in.channels;
    const SumOfParts d_kernel(layer_.d_kernel, weights, parts_);
    for (Index part = 0; layer_.d_kernel && part < parts_; part++) {
      std::fill_n(d_kernel.part(part), weights, 0.f);
    }
    for_each_line(pool, true,
                  [&](Index part, const Band& band, const Window& in, Rows rows, float* line) {
                    layer_.read_output_gradient(rows.image, rows.first, line);
                    Operation::backward(in, line, layer_.d_kernel ? d_kernel.part(part) : nullptr);
                    if (layer_.dx) band.retire(rows);
                  });
    d_kernel.add_up(pool);
  }

 private:
  template <class Visit>
  void for_each_line(const Team& pool, bool with_gradient, Visit visit) const {
    const Band plan(layer_, Places::of(layer_.down, layer_.out.height),
                    Places::of(layer_.across, layer_.out.width), 1, with_gradient);
    pool.for_each(parts_, [&](Index part) {
      const Scratch memory(plan.floats()), line(layer_.out.width * layer_.out.pitch());
      const Band band = plan.at(memory).only_real_lines();
      Window window{layer_};
      const Index end = layer_.images * (part + 1) / parts_;
      for (Index image = layer_.images * part / parts_; image < end; image++) {
        for (Index row = 0; row < layer_.out.height; row++) {
          const Rows rows{image, row, row + 1};
          band.advance(rows);
          window.move_to(band, row);
          visit(part, band, window, rows, line);
        }
      }
    });
  }

  const Layer& layer_;
  Index parts_;
};
