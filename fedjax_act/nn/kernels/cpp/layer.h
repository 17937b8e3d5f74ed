// One layer's arrays, and the only code that reads and writes its images.
//
//     y = operation(activation(x * factor + offset + addend), kernel)
//
// Operations work on lines of scratch, whose pixels are whole vectors, with anything in the lanes
// past the channels. The normalisation and the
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
    const Index start = in.line(image, row);
    const float *const from = x + start, *const extra = addend ? addend + start : nullptr;
    with_activation(activation, [&](auto act) {
      for_each_run(in, [&](auto run) LAMBDA {
        const auto [scale, shift] = coefficients(image, run.channel, run.left);
        run.for_each_pixel(
            [&, scale = scale, shift = shift](Index at, Index in_line, Index ahead) LAMBDA {
              __builtin_prefetch(from + ahead);
              Vector value = load(from + at, run.lanes) * scale + shift;
              if (UNLIKELY(extra))
                __builtin_prefetch(extra + ahead), value += load(extra + at, run.lanes);
              store(line + in_line, act.value(value));
            });
      });
    });
  }

  // An image's rows must come in order, from one thread at a time.
  void write_output(Index image, Index row, const float* line) const {
    float* const to = y + out.line(image, row);
    float *const own_sums = sums + image * out.channels, *const own_squares =
                                                             squares + image * out.channels;
    for_each_run(out, [&](auto run) LAMBDA {
      Total sum, square;
      run.for_each_pixel([&](Index at, Index in_line, Index ahead) LAMBDA {
        const Vector value = load(line + in_line);
        __builtin_prefetch(to + ahead, 1);
        store(to + at, value, run.lanes);
        sum.add(value), square.add(value * value);
      });
      sum.write(own_sums + run.channel, row || run.first, run.left);
      square.write(own_squares + run.channel, row || run.first, run.left);
    });
  }

  // The gradient of y, with what reaches it by way of its sums.
  void read_output_gradient(Index image, Index row, float* line) const {
    const Index start = out.line(image, row);
    const float *const from = dy ? dy + start : nullptr, *const values = y ? y + start : nullptr;
    for_each_run(out, [&](auto run) LAMBDA {
      const Index own = image * out.channels + run.channel;
      const Vector shift = d_sums ? load(d_sums + own, run.left) : Vector{};
      const Vector scale = d_squares ? 2 * load(d_squares + own, run.left) : Vector{};
      run.for_each_pixel([&](Index at, Index in_line, Index ahead) LAMBDA {
        Vector value = shift;
        if (from) __builtin_prefetch(from + ahead), value += load(from + at, run.lanes);
        if (values)
          __builtin_prefetch(values + ahead), value += load(values + at, run.lanes) * scale;
        store(line + in_line, value);
      });
    });
  }

  // From the gradient of a `line` that `read_input` gave. Rows must come in order here too.
  void write_input_gradient(Index image, Index row, const float* line, const float* d_line) const {
    const Index start = in.line(image, row), own = image * in.channels;
    const float *const from = x + start, *const extra = addend ? addend + start : nullptr;
    float *const to = dx + start, *const d_extra = addend ? d_addend + start : nullptr;
    with_activation(activation, [&](auto act) {
      for_each_run(in, [&](auto run) LAMBDA {
        const auto [scale, shift] = coefficients(image, run.channel, run.left);
        Total d_scale, d_shift;
        run.for_each_pixel(
            [&, scale = scale, shift = shift](Index at, Index in_line, Index ahead) LAMBDA {
              Vector raw = load(from + at, run.lanes), value = raw * scale + shift;
              if (extra) value += load(extra + at, run.lanes);
              const Vector d = load(d_line + in_line) * act.slope(value, load(line + in_line));
              __builtin_prefetch(to + ahead, 1);
              store(to + at, d * scale, run.lanes);
              if (UNLIKELY(extra))
                __builtin_prefetch(d_extra + ahead, 1), store(d_extra + at, d, run.lanes);
              d_scale.add(d * raw), d_shift.add(d);
            });
        if (!factor) return;
        d_scale.write(d_factor + own + run.channel, row || run.first, run.left);
        d_shift.write(d_offset + own + run.channel, row || run.first, run.left);
      });
    });
  }

 private:
  // One vector of channels, whose coefficients and sums stay in registers, over some pixels.
  template <class Lanes>
  struct Run {
    Index channel, first, last, channels, pitch;
    Lanes lanes;  // that are read and written of each pixel, as a constant where they are all
    Index left = channels - channel;

    // `visit` gets where the vector is in the array's line and in scratch. No processor foresees
    // that order, so it also gets a place to prefetch, which moves through the next pixels in
    // order.
    template <class Visit>
    INLINE void for_each_pixel(Visit visit) const {
      Index at = first * channels + channel, in_line = first * pitch + channel;
      const Index end = last * channels + channel;
      Index ahead = last * channels + channel * (last - first);
      do {
        visit(at, in_line, ahead);
        ahead += kLanes, at += channels, in_line += pitch;
      } while (at != end);
    }
  };

  template <class Visit>
  static INLINE void for_each_run(const Shape& shape, Visit visit) {
    using Whole = std::integral_constant<Index, kLanes>;
    const Index width = shape.width, channels = shape.channels, pitch = shape.pitch();
    const Index whole = channels / kLanes * kLanes, rest = channels - whole;
    // A last vector that is not full goes first. It can then spill into the next pixels, which are
    // written later, as long as it stays within the line.
    const Index spilling =
        rest ? std::max<Index>(0, width - divide_up(kLanes - rest, channels)) : 0;
    if (spilling) visit(Run<Whole>{whole, 0, spilling, channels, pitch, {}});
    if (rest) visit(Run<Index>{whole, spilling, width, channels, pitch, rest});
    const Index pixels = channels > 64 ? 8 : 32;
    for (Index first = 0; first < width; first += pixels) {
      const Index last = std::min(width, first + pixels);
      for (Index channel = 0; channel < whole; channel += kLanes) {
        visit(Run<Whole>{channel, first, last, channels, pitch, {}});
      }
    }
  }

  // A sum in two halves, so that an addition need not wait for the one before it.
  struct Total {
    Vector older{}, newer{};

    INLINE void add(Vector term) { older = std::exchange(newer, older + term); }
    INLINE void write(float* to, bool begun, Index left) const {
      store(to, begun ? load(to, left) + (older + newer) : older + newer, left);
    }
  };

  struct Coefficients {
    Vector scale, shift;
  };

  INLINE Coefficients coefficients(Index image, Index channel, Index left) const {
    if (!factor) return {broadcast(1), Vector{}};
    const Index at = image * in.channels + channel;
    return {load(factor + at, left), load(offset + at, left)};
  }
};
