// Two schemes for `Convolution` that multiply by the kernel as it is.
#pragma once

#include <vector>

#include "chunk.h"

// What both share: a place is a pixel of the output.
struct Untransformed {
  static constexpr int kTaps = 1, kPositions = 1;

  const Layer& layer;
  Places down = Places::of(layer.down, layer.out.height);
  Places across = Places::of(layer.across, layer.out.width);

  static INLINE void spread(const Vector* taps, float* to, Index) { store(to, taps[0]); }
  static INLINE void collect(const float* from, Index, Vector* taps) { taps[0] = load(from); }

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

  float* line_of(const Matrices& matrix, const Rows& rows, Index row) const {
    return matrix.at(0, (row - rows.first) * across.count);
  }
};

// A 1x1 window that visits every pixel: the lines are the matrix.
struct Pointwise : Untransformed {
  static constexpr bool kUsesBand = false, kGathers = true;
  using Products = GatheredProducts<1>;

  static bool suits(const Layer& layer) {
    auto plain = [](const Axis& axis) { return axis.size == 1 && axis.stride == 1; };
    return plain(layer.down) && plain(layer.across) && layer.in.height == layer.out.height &&
           layer.in.width == layer.out.width;
  }

  Cut taps() const { return {1, 1}; }
  Index gathered_pitch() const { return layer.in.pitch(); }
  Band band(Index rows, bool with_gradient) const {
    return {layer, down, across, rows, with_gradient};
  }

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

// Any window. The products read the bands where they lie, by lists of offsets.
//
// With few channels, a panel holds many taps, so that its sums are long. With more it holds one,
// and leaves out the places at which that tap meets the padding: in small images, most of them.
struct Direct : Untransformed {
  static constexpr bool kUsesBand = true, kGathers = false;
  static constexpr Index kMostTerms = 160;  // of a panel of several taps
  class Products;

  static bool by_tap(const Layer& layer) { return layer.in.channels >= 48; }

  Index gathered_pitch() const { return 0; }
  Cut taps() const {
    const Index most = by_tap(layer) ? 1 : kMostTerms / layer.in.channels;
    return Cut::evenly(layer.down.size * layer.across.size, most);
  }

  // Taps of several lines are a fixed distance apart only in a band that never wraps around.
  Band band(Index rows, bool with_gradient) const {
    if (by_tap(layer)) return Band(layer, down, across, rows, with_gradient).only_real_lines();
    return Band(layer, down, across, down.count, with_gradient);
  }

  void gather_input(const Band& band, const Rows& rows, const Matrices&) const {
    band.advance(rows);
  }

  void scatter_input_gradient(const Band& band, const Rows& rows, const Matrices&,
                              const Matrices&) const {
    band.retire(rows);
  }
};

class Direct::Products {
 public:
  Products(const Layer& layer, const Chunk& chunk) : layer_(layer), chunk_(chunk) {}

  // Returns whether the block adds to any output.
  bool select(const Block& block) {
    const bool listed =
        block.taps.start == block_.taps.start && block.channels.size == block_.channels.size;
    block_ = block;
    if (!listed) list_places(), list_entries();
    return !places_.empty();
  }

  void add_to_output(const Matrices& panel) const {
    multiply(inputs(), panel.view(0), outputs().in_vectors(), places_.size(), depth(),
             block_.features.size, true);
  }

  void add_to_kernel_gradient(const Matrices& panel) const {
    multiply(inputs().transposed(), outputs(), panel.view(0).in_vectors(), depth(), places_.size(),
             block_.features.size, !chunk_.first);
  }

  void add_to_input_gradient(const Matrices& turned) const {
    const View<Listed, Listed> d_inputs{chunk_.band.gradient(0) + block_.channels.start,
                                        pixels_.data(), vectors_.data()};
    multiply(outputs(), turned.view(0), d_inputs, places_.size(), block_.features.size,
             block_.taps.size * round_up(block_.channels.size, kLanes), true);
  }

 private:
  Index depth() const { return block_.taps.size * block_.channels.size; }

  View<Listed, Listed> inputs() const {
    return {chunk_.band.line(0) + block_.channels.start, pixels_.data(), entries_.data()};
  }
  View<Listed, Even> outputs() const {
    return {chunk_.outputs.data + block_.features.start, places_.data(), {1}};
  }

  // How far a tap is from the window's start, in lines and in pixels.
  std::pair<Index, Index> position(Index tap) const {
    return {tap / layer_.across.size * layer_.down.dilation,
            tap % layer_.across.size * layer_.across.dilation};
  }

  // The places, and the pixel that the block's first tap meets at each.
  void list_places() {
    const Band& band = chunk_.band;
    const Axis& across = layer_.across;
    const auto [line, pixel] = position(block_.taps.start);
    const bool skips = by_tap(layer_);
    const Index width = layer_.out.width, pitch = layer_.in.pitch();
    auto reaching = [&, pixel = pixel](Index column) {  // The first place that is at or past it.
      return std::clamp<Index>(divide_up(column + across.padding - pixel, across.stride), 0, width);
    };
    const Index first = skips ? reaching(0) : 0, last = skips ? reaching(layer_.in.width) : width;

    pixels_.resize(chunk_.places), places_.resize(chunk_.places);
    Index count = 0;
    for (Index row = chunk_.rows.first; row < chunk_.rows.last; row++) {
      const Index number = row * layer_.down.stride + line;
      if (skips && !band.is_real(number)) continue;
      const Index start = band.line(number) - band.line(0) + pixel * pitch;
      for (Index place = first; place < last; place++, count++) {
        pixels_[count] = start + place * across.stride * pitch;
        places_[count] = ((row - chunk_.rows.first) * width + place) * chunk_.outputs.pitch;
      }
    }
    const Index to_next_image = chunk_.places / chunk_.images * chunk_.outputs.pitch;
    for (Index i = count; i < count * chunk_.images; i++) {
      pixels_[i] = pixels_[i - count] + band.floats();
      places_[i] = places_[i - count] + to_next_image;
    }
    pixels_.resize(count * chunk_.images), places_.resize(count * chunk_.images);
  }

  // Where each channel and each vector of the block's taps lies, from the first tap's pixel.
  void list_entries() {
    const auto [first_line, first_pixel] = position(block_.taps.start);
    entries_.clear(), vectors_.clear();
    for (Index t = 0; t < block_.taps.size; t++) {
      const auto [line, pixel] = position(block_.taps.start + t);
      const Index start = chunk_.band.line(line) - chunk_.band.line(first_line) +
                          (pixel - first_pixel) * layer_.in.pitch();
      for (Index c = 0; c < block_.channels.size; c++) entries_.push_back(start + c);
      for (Index c = 0; c < block_.channels.size; c += kLanes) vectors_.push_back(start + c);
    }
  }

  const Layer& layer_;
  const Chunk& chunk_;
  Block block_{};
  std::vector<Index> pixels_, places_, entries_, vectors_;
};
