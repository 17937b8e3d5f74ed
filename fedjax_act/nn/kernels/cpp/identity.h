// A layer that does nothing between reading a line and writing it.
#pragma once

#include "layer.h"
#include "threads.h"

struct Identity {
  const Layer& layer;
  Index length = layer.in.width * layer.in.pitch();  // of a line

  void forward(const Team& pool) const {
    pool.for_each(layer.images, [&](Index image) {
      const Scratch line(length);
      for (Index row = 0; row < layer.in.height; row++) {
        layer.read_input(image, row, line);
        layer.write_output(image, row, line);
      }
    });
  }

  void backward(const Team& pool) const {
    pool.for_each(layer.images, [&](Index image) {
      const Scratch line(length), d_line(length);
      for (Index row = 0; row < layer.in.height; row++) {
        layer.read_input(image, row, line);
        layer.read_output_gradient(image, row, d_line);
        layer.write_input_gradient(image, row, line, d_line);
      }
    });
  }
};
