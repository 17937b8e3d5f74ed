// Two schemes for `Convolution` that multiply by the kernel as it is.
#pragma once

#include "band.h"
#include "products.h"

// A row of the input matrix is all that the window covers at one pixel of the output.
struct Patches {
  static constexpr int kTaps = 1, kPositions = 1;
  static constexpr bool kUsesBand = true;

  const Layer& layer;
  Places down = Places::of(layer.down, layer.out.height);
  Places across = Places::of(layer.across, layer.out.width);
  Index depth = layer.down.size * layer.across.size * layer.in.channels;
  Index input_pitch = pitch_for(depth + kLanes);  // The last tap's last vector spills over.

  static INLINE void spread(const Vector* taps, float* to, Index) { store(to, taps[0]); }
  static INLINE void collect(const float* from, Index, Vector* taps) { taps[0] = load(from); }

  void gather_input(const Band& band, const Rows& rows, const Matrices& inputs) const {
    band.advance(rows);
    for_each_entry(
        rows, inputs, [&](Index number) { return band.line(number); },
        [](float* entry, const float* pixel) { store(entry, load(pixel)); });
  }

  void scatter_output(const Rows& rows, const Matrices& outputs) const {
    for (Index row = rows.first; row < rows.last; row++) {
      layer.write_output(rows.image, row, line_of(outputs, rows, row));
    }
  }

  void gather_output_gradient(const Rows& rows, const Matrices& d_outputs) const {
    for (Index row = rows.first; row < rows.last; row++) {
      layer.read_output_gradient(rows.image, row, line_of(d_outputs, rows, row));
    }
  }

  void scatter_input_gradient(const Band& band, const Rows& rows, const Matrices&,
                              const Matrices& d_inputs) const {
    for_each_entry(
        rows, d_inputs, [&](Index number) { return band.gradient(number); },
        [](const float* entry, float* pixel) { add_to(pixel, load(entry)); });
    band.retire(rows);
  }

 protected:
  float* line_of(const Matrices& matrix, const Rows& rows, Index row) const {
    return matrix.at(0, (row - rows.first) * across.count);
  }

 private:
  // Taps go in order, so what a vector spills into the next tap's entries is overwritten.
  template <class Line, class Visit>
  INLINE void for_each_entry(const Rows& rows, const Matrices& matrix, Line line,
                             Visit visit) const {
    const Index channels = layer.in.channels, pitch = layer.in.pitch(), places = across.count;
    const Index pixel_step = across.step * pitch, entry_step = matrix.pitch;
    for (Index row = rows.first; row < rows.last; row++) {
      float* entries = line_of(matrix, rows, row);
      for (Index i = 0; i < layer.down.size; i++) {
        float* const pixels = line(row * down.step + i * layer.down.dilation);
        for (Index j = 0; j < layer.across.size; j++, entries += channels) {
          float *entry = entries, *pixel = pixels + j * layer.across.dilation * pitch;
          for (Index place = 0; place < places; place++, entry += entry_step, pixel += pixel_step) {
            for (Index c = 0; c < channels; c += kLanes) visit(entry + c, pixel + c);
          }
        }
      }
    }
  }
};

// A 1x1 window that visits every pixel, as in a dense layer: the lines are the matrix.
struct Pointwise : Patches {
  static constexpr bool kUsesBand = false;

  static bool suits(const Layer& layer) {
    auto plain = [](const Axis& axis) { return axis.size == 1 && axis.stride == 1; };
    return plain(layer.down) && plain(layer.across) && layer.in.height == layer.out.height &&
           layer.in.width == layer.out.width;
  }

  explicit Pointwise(const Layer& layer) : Patches{layer} { input_pitch = layer.in.pitch(); }

  void gather_input(const Band&, const Rows& rows, const Matrices& inputs) const {
    for (Index row = rows.first; row < rows.last; row++) {
      layer.read_input(rows.image, row, line_of(inputs, rows, row));
    }
  }

  void scatter_input_gradient(const Band&, const Rows& rows, const Matrices& inputs,
                              const Matrices& d_inputs) const {
    for (Index row = rows.first; row < rows.last; row++) {
      layer.write_input_gradient(rows.image, row, line_of(inputs, rows, row),
                                 line_of(d_inputs, rows, row));
    }
  }
};
