// The piece of a convolution that is in the cache at one time, and its products with a panel.
#pragma once

#include "band.h"
#include "panels.h"

// Either several whole images, or some rows of one.
struct Chunk {
  Rows rows;  // of its first image
  Index images, places;
  bool first, last;  // of its part
  Band band;         // of its first image. The others' follow it in memory.
  // These have a row for each place. In the backward pass, `outputs` holds their gradient.
  Matrices inputs, d_inputs, outputs;
};

// The products of a scheme that gathers its input into `kPositions` matrices.
template <int kPositions>
struct GatheredProducts {
  const Layer& layer;
  const Chunk& chunk;
  Block block{};

  // Returns whether the block adds to any output.
  bool select(const Block& next) {
    block = next;
    return true;
  }

  void add_to_output(const Matrices& panel) const {
    multiply(chunk.inputs.from(0, block.channels.start), panel, outputs(), kPositions, chunk.places,
             block.channels.size, block.features.size, block.channels.start > 0);
  }

  void add_to_kernel_gradient(const Matrices& panel) const {
    multiply(chunk.inputs.from(0, block.channels.start).transposed(), outputs(), panel, kPositions,
             block.channels.size, chunk.places, block.features.size, !chunk.first);
  }

  void add_to_input_gradient(const Matrices& turned) const {
    multiply(outputs(), turned, chunk.d_inputs.from(0, block.channels.start), kPositions,
             chunk.places, block.features.size, block.channels.size, block.features.start > 0);
  }

 private:
  Matrices outputs() const { return chunk.outputs.from(0, block.features.start); }
};
