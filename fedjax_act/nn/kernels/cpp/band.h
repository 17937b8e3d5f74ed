// The lines of one input image that a moving window needs, padded with zeros, in a ring.
#pragma once

#include "layer.h"

// Where a window stands: `count` places, `step` apart, at each of which it covers `reach` pixels.
struct Places {
  Index count, step, reach;

  static Places of(const Axis& axis, Index count) { return {count, axis.stride, axis.reach()}; }
};

// The rows of places from `first` to before `last`, in one image.
struct Rows {
  Index image, first, last;
};

class Band {
 public:
  // A band holds up to `most_rows` rows of places, and if `with_gradient` the lines' gradient.
  Band(const Layer& layer, Places down, Places across, Index most_rows, bool with_gradient)
      : layer_(layer),
        down_(down),
        pitch_(layer.in.pitch()),
        before_(layer.across.padding * pitch_),
        after_(before_ + layer.in.width * pitch_),
        length_(pitch_for(
            std::max(after_, ((across.count - 1) * across.step + across.reach) * pitch_))),
        lines_(most_rows * down.step + down.reach - 1),
        with_gradient_(with_gradient) {}

  Index floats() const { return (1 + with_gradient_) * lines_ * length_; }

  Band at(float* memory) const {
    Band band = *this;
    band.memory_ = memory;
    return band;
  }

  // The band of an image that comes so many after this one.
  Band later(Index images) const { return at(memory_ + images * floats()); }

  // For a reader that keeps to the real lines. The others are then left unwritten.
  Band only_real_lines() const {
    Band band = *this;
    band.clears_padding_lines_ = false;
    return band;
  }

  // Lines and pixels are counted from the start of the padding.
  float* line(Index number) const { return memory_ + number % lines_ * length_; }
  float* gradient(Index number) const { return line(number) + lines_ * length_; }

  bool is_real(Index number) const {
    return number >= layer_.down.padding && number < layer_.down.padding + layer_.in.height;
  }

  // Brings in the lines that these rows need and those before them did not. The padding's
  // gradient is never read, and so is not cleared.
  void advance(const Rows& rows) const {
    for (Index number = end_of(rows.first); number < end_of(rows.last); number++) {
      float* const to = line(number);
      if (!is_real(number)) {
        if (clears_padding_lines_) std::fill_n(to, length_, 0.f);
        continue;
      }
      const bool is_skipped = down_.reach < down_.step && number % down_.step >= down_.reach;
      if (is_skipped && !with_gradient_) continue;
      std::fill(to, to + before_, 0.f);
      std::fill(to + after_, to + length_, 0.f);
      layer_.read_input(rows.image, number - layer_.down.padding, to + before_);
      if (with_gradient_) std::fill(gradient(number) + before_, gradient(number) + after_, 0.f);
    }
  }

  // Writes out the gradient of the lines to which no later row adds.
  void retire(const Rows& rows) const {
    const Index end = rows.last == down_.count ? end_of(rows.last) : rows.last * down_.step;
    for (Index number = rows.first * down_.step; number < end; number++) {
      if (!is_real(number)) continue;
      layer_.write_input_gradient(rows.image, number - layer_.down.padding, line(number) + before_,
                                  gradient(number) + before_);
    }
  }

 private:
  // Lines that a stride skips count too, since their gradient must be written as zero.
  Index end_of(Index rows) const {
    if (rows == 0) return 0;
    const Index end = (rows - 1) * down_.step + std::max(down_.reach, down_.step);
    return rows < down_.count ? end : std::max(end, layer_.down.padding + layer_.in.height);
  }

  const Layer& layer_;
  Places down_;
  Index pitch_, before_, after_, length_, lines_;
  bool with_gradient_, clears_padding_lines_ = true;
  float* memory_ = nullptr;
};
