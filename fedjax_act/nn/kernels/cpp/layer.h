// One layer's arrays, and the only code that reads and writes its images.
//
//     y = operation(activation(x * factor + offset + addend), kernel)
//
// Operations work on lines of scratch, whose pixels are whole vectors. The normalisation and the
// activation are applied as a line comes in, and the sums that the next normalisation needs are
// taken as one goes out. So neither costs a pass over memory, forward or backward.
#pragma once

#include "activations.h"

// Images are [images, height, width, channels].
struct Shape {
  Index height, width, channels;

  Index pitch() const { return pitch_for(channels); }  // of a pixel in scratch
  Index line(Index image, Index row) const { return (image * height + row) * width * channels; }
};

// How a window moves along the height or the width. `padding` is that before the image.
struct Axis {
  Index size, stride, dilation, padding;

  Index reach() const { return (size - 1) * dilation + 1; }
};

// An array that is absent, or a gradient that is not wanted, is null.
struct Layer {
  Index images;
  Shape in, out;
  Axis down, across;
  Activation activation;
  const float *x, *factor, *offset, *addend, *kernel;  // factor and offset: [images, channels]
  float *y, *sums, *squares;                           // of y, as [images, channels]
  const float *dy, *d_sums, *d_squares;
  float *dx, *d_factor, *d_offset, *d_addend, *d_kernel;

  void read_input(Index image, Index row, float* line) const {
    const Index channels = in.channels, pitch = in.pitch(), start = in.line(image, row);
    with_activation(activation, [&](auto act) {
      for_each_run(in, [&, x = x, addend = addend](Run run, auto left) {
        const auto [scale, shift] = coefficients(image, run.channel);
        for (Index i = run.first, ahead = start + run.ahead; i < run.last; i++, ahead += kLanes) {
          const Index at = start + i * channels + run.channel;
          __builtin_prefetch(x + ahead);
          Vector value = load(x + at, left) * scale + shift;
          if (addend) __builtin_prefetch(addend + ahead), value += load(addend + at, left);
          store(line + i * pitch + run.channel, act.value(value));
        }
      });
    });
  }

  // An image's rows must come in order, from one thread at a time.
  void write_output(Index image, Index row, const float* line) const {
    const Index channels = out.channels, pitch = out.pitch();
    float* const to = y + out.line(image, row);
    for_each_run(out, [&](Run run, auto left) {
      Vector sum{}, square{};
      for (Index i = run.first, ahead = run.ahead; i < run.last; i++, ahead += kLanes) {
        __builtin_prefetch(to + ahead, 1);
        Vector value = load(line + i * pitch + run.channel);
        store(to + i * channels + run.channel, value, left);
        sum += value, square += value * value;
      }
      tally(sums + image * channels + run.channel, row || run.first, sum, left);
      tally(squares + image * channels + run.channel, row || run.first, square, left);
    });
  }

  // The gradient of y, with what reaches it by way of its sums.
  void read_output_gradient(Index image, Index row, float* line) const {
    const Index channels = out.channels, pitch = out.pitch(), start = out.line(image, row);
    for_each_run(out, [&, y = y, dy = dy](Run run, auto left) {
      const Index own = image * channels + run.channel;
      const Vector shift = d_sums ? load(d_sums + own, left) : Vector{};
      const Vector scale = d_squares ? 2 * load(d_squares + own, left) : Vector{};
      for (Index i = run.first, ahead = start + run.ahead; i < run.last; i++, ahead += kLanes) {
        const Index at = start + i * channels + run.channel;
        Vector value = shift;
        if (dy) __builtin_prefetch(dy + ahead), value += load(dy + at, left);
        if (y) __builtin_prefetch(y + ahead), value += load(y + at, left) * scale;
        store(line + i * pitch + run.channel, value);
      }
    });
  }

  // From the gradient of a `line` that `read_input` gave. Rows must come in order here too.
  void write_input_gradient(Index image, Index row, const float* line, const float* d_line) const {
    const Index channels = in.channels, pitch = in.pitch(), start = in.line(image, row);
    with_activation(activation, [&](auto act) {
      for_each_run(in, [&, x = x, addend = addend, dx = dx, d_addend = d_addend](Run run,
                                                                                 auto left) {
        const auto [scale, shift] = coefficients(image, run.channel);
        Vector d_scale{}, d_shift{};
        for (Index i = run.first, ahead = start + run.ahead; i < run.last; i++, ahead += kLanes) {
          const Index at = start + i * channels + run.channel, in_line = i * pitch + run.channel;
          __builtin_prefetch(dx + ahead, 1);
          Vector raw = load(x + at, left), value = raw * scale + shift;
          if (addend) value += load(addend + at, left);
          Vector d = load(d_line + in_line) * act.slope(value, load(line + in_line));
          store(dx + at, d * scale, left);
          if (addend) __builtin_prefetch(d_addend + ahead, 1), store(d_addend + at, d, left);
          d_scale += d * raw, d_shift += d;
        }
        if (!factor) return;
        tally(d_factor + image * channels + run.channel, row || run.first, d_scale, left);
        tally(d_offset + image * channels + run.channel, row || run.first, d_shift, left);
      });
    });
  }

 private:
  // One vector of channels, whose coefficients and sums stay in registers, over some pixels.
  // No processor foresees that order, so the loops prefetch from `ahead` on.
  struct Run {
    Index channel, first, last, ahead;
  };

  // `visit` also gets the channels that are left, as a constant where they fill the vector.
  template <class Visit>
  static INLINE void for_each_run(const Shape& shape, Visit visit) {
    const Index width = shape.width, channels = shape.channels;
    const Index pixels = std::min(width, std::max<Index>(8, 1024 / channels));
    for (Index first = 0; first < width; first += pixels) {
      Run run{0, first, std::min(width, first + pixels), (first + pixels) * channels};
      for (; run.channel + kLanes <= channels; run.channel += kLanes) {
        visit(run, std::integral_constant<Index, kLanes>());
        run.ahead += (run.last - first) * kLanes;
      }
      if (run.channel < channels) visit(run, channels - run.channel);
    }
  }

  struct Coefficients {
    Vector scale, shift;
  };

  INLINE Coefficients coefficients(Index image, Index c) const {
    if (!factor) return {broadcast(1), Vector{}};
    const Index at = image * in.channels + c, left = in.channels - c;
    return {load(factor + at, left), load(offset + at, left)};
  }

  static INLINE void tally(float* total, bool begun, Vector share, Index left) {
    store(total, begun ? load(total, left) + share : share, left);
  }
};
