// A convolution and its gradients, as matrix products on chunks that stay in the cache.
//
// A scheme brings in the input of a chunk's places, multiplies it by the kernel's panels, and
// scatters the products to the output.
//
// Usually the images are cut into parts, each of which one thread takes through all of that. A
// kernel that is large beside its images is the greater cost, so there the threads work on one
// chunk together and share out the panels, each of which is made only as it is needed.
#pragma once

#include "chunk.h"
#include "threads.h"

template <class Scheme>
class Convolution {
 public:
  explicit Convolution(const Layer& layer) : layer_(layer), scheme_{layer} {
    const Index per_image = scheme_.down.count * scheme_.across.count;
    const Index all = layer.images * per_image;
    const Index per_place = kPositions * (layer.in.pitch() + layer.out.pitch());  // of scratch
    const Index weights =
        kPositions * scheme_.taps().total * layer.in.channels * layer.out.channels;
    together_ = layer.images == 1 || (weights > kManyWeights && all * per_place < 2 * weights);

    // Each part has a gradient of the kernel to finish and to add, so many parts must be larger.
    const Index wanted =
        std::max(std::min<Index>(all / kFewestInPart, 4), all / (4 * kFewestInPart));
    // An even number, since the number of threads usually is.
    parts_ =
        together_ ? 1 : std::clamp<Index>(wanted, 2, std::min(layer.images, kMostParts)) / 2 * 2;

    const Index cached = std::clamp(kChunkFloats / per_place, kFewestInChunk, kMostInChunk);
    const Index places = together_ ? kMostInChunk : cached;
    chunk_images_ = std::clamp<Index>(places / per_image, 1, divide_up(layer.images, parts_));
    const Index bands = divide_up(scheme_.down.count, divide_up(places, scheme_.across.count));
    chunk_rows_ = divide_up(scheme_.down.count, bands);

    // Panels that are made as they are needed are low and wide, which reads the kernel in order.
    const Index widest = !together_ ? 128 : kPositions == 1 ? 256 : 64;
    panels_ = {scheme_.taps(), Cut::in_vectors(layer.in.channels, together_ ? 32 : 128),
               Cut::in_vectors(layer.out.channels, widest)};
  }

  void forward(const Team& pool) const {
    const Scratch packed(together_ ? 0 : panels_.all_floats());
    prepack(pool, packed, &Panels<Scheme>::pack);
    const Index across = panels_.features.count();
    for_each_part(pool, [&](const Team& team, Index part) {
      for_each_chunk(part, false, [&](const Chunk& chunk) {
        for_each_image(team, chunk, [&](const Band& band, const Rows& rows, Index place) {
          scheme_.gather_input(band, rows, chunk.inputs.from(place, 0));
        });
        if (!Scheme::kGathers) std::fill_n(chunk.outputs.data, chunk.outputs.stride, 0.f);
        team.for_each(across, [&](Index column) {
          const Scratch spare(panels_.floats());
          typename Scheme::Products products{layer_, chunk};
          for (Index number = column; number < panels_.count(); number += across) {
            const Block block = panels_.block(number);
            if (!products.select(block)) continue;
            products.add_to_output(
                panels_.upright(panel(packed, spare, block, &Panels<Scheme>::pack)));
          }
        });
        for_each_image(team, chunk, [&](const Band&, const Rows& rows, Index place) {
          scheme_.scatter_output(rows, chunk.outputs.from(place, 0));
        });
      });
    });
  }

  void backward(const Team& pool) const {
    const Scratch packed(together_ || !layer_.dx ? 0 : panels_.all_floats());
    if (layer_.dx) prepack(pool, packed, &Panels<Scheme>::pack_turned);
    const Index taps = layer_.down.size * layer_.across.size;
    const SumOfParts d_kernel(layer_.d_kernel, taps * layer_.in.channels * layer_.out.channels,
                              parts_);
    const bool one_chunk =
        chunk_rows_ == scheme_.down.count && chunk_images_ * parts_ >= layer_.images;
    // Each thread adds to the gradient of its own channels.
    const Index share = panels_.count() / panels_.channels.count();
    for_each_part(pool, [&](const Team& team, Index part) {
      const Scratch running(layer_.d_kernel && !one_chunk ? panels_.all_floats() : 0);
      for_each_chunk(part, layer_.dx, [&](const Chunk& chunk) {
        for_each_image(team, chunk, [&](const Band& band, const Rows& rows, Index place) {
          scheme_.gather_input(band, rows, chunk.inputs.from(place, 0));
          scheme_.gather_output_gradient(rows, chunk.outputs.from(place, 0));
        });
        team.for_each(panels_.channels.count(), [&](Index row) {
          const Scratch spare(panels_.floats());
          typename Scheme::Products products{layer_, chunk};
          for (Index number = row * share; number < (row + 1) * share; number++) {
            const Block block = panels_.block(number);
            const bool is_used = products.select(block);
            if (layer_.d_kernel) {
              float* const sum = one_chunk ? spare : running + block.offset;
              products.add_to_kernel_gradient(panels_.upright(sum));
              if (chunk.last) panels_.unpack_gradient(sum, block, d_kernel.part(part));
            }
            if (layer_.dx && is_used) {
              products.add_to_input_gradient(
                  panels_.turned(panel(packed, spare, block, &Panels<Scheme>::pack_turned)));
            }
          }
        });
        if (!layer_.dx) return;
        for_each_image(team, chunk, [&](const Band& band, const Rows& rows, Index place) {
          scheme_.scatter_input_gradient(band, rows, chunk.inputs.from(place, 0),
                                         chunk.d_inputs.from(place, 0));
        });
      });
    });
    d_kernel.add_up(pool);
  }

 private:
  static constexpr Index kPositions = Scheme::kPositions;
  static constexpr Index kChunkFloats = 12 * 1024, kManyWeights = 64 * 1024, kMostParts = 32;
  static constexpr Index kFewestInChunk = 64, kMostInChunk = 256, kFewestInPart = 128;  // places

  using Pack = void (Panels<Scheme>::*)(const float*, const Block&, float*) const;

  template <class Work>
  void for_each_part(const Team& pool, Work work) const {
    if (together_) return work(pool, 0);
    const Team team = pool.size >= 2 * parts_ ? pool : Team();  // Threads without a part help.
    pool.for_each(parts_, [&](Index part) { work(team, part); });
  }

  // All chunks of a part use the same scratch.
  template <class Work>
  void for_each_chunk(Index part, bool with_gradient, Work work) const {
    const Index rows = scheme_.down.count, across = scheme_.across.count;
    const Index input_pitch = scheme_.gathered_pitch(), pitch = layer_.out.pitch();
    const Index gradient_pitch = with_gradient && Scheme::kGathers ? layer_.in.pitch() : 0;
    auto stride = [&](Index pitch) {
      return pitch_for(chunk_images_ * chunk_rows_ * across * pitch);
    };
    const Band band = scheme_.band(chunk_rows_, with_gradient);
    const Scratch bands(Scheme::kUsesBand ? chunk_images_ * band.floats() : 0);
    const Scratch inputs(kPositions * stride(input_pitch)), outputs(kPositions * stride(pitch));
    const Scratch d_inputs(kPositions * stride(gradient_pitch));

    const Index start = layer_.images * part / parts_, end = layer_.images * (part + 1) / parts_;
    for (Index image = start; image < end; image += chunk_images_) {
      const Index images = std::min(chunk_images_, end - image);
      for (Index row = 0; row < rows; row += chunk_rows_) {
        const Index last = std::min(rows, row + chunk_rows_);
        work(Chunk{{image, row, last},
                   images,
                   images * (last - row) * across,
                   image == start && row == 0,
                   image + images == end && last == rows,
                   band.at(bands),
                   {inputs, stride(input_pitch), input_pitch},
                   {d_inputs, stride(gradient_pitch), gradient_pitch},
                   {outputs, stride(pitch), pitch}});
      }
    }
  }

  // `visit` gets an image's band, its rows, and the first of its places in the chunk.
  template <class Visit>
  void for_each_image(const Team& team, const Chunk& chunk, Visit visit) const {
    team.for_each(chunk.images, [&](Index i) {
      visit(chunk.band.later(Scheme::kUsesBand ? i : 0),
            Rows{chunk.rows.image + i, chunk.rows.first, chunk.rows.last},
            i * chunk.places / chunk.images);
    });
  }

  void prepack(const Team& pool, float* packed, Pack pack) const {
    if (together_) return;
    pool.for_each(panels_.count(), [&](Index number) {
      const Block block = panels_.block(number);
      (panels_.*pack)(layer_.kernel, block, packed + block.offset);
    });
  }

  float* panel(float* packed, float* spare, const Block& block, Pack pack) const {
    if (!together_) return packed + block.offset;
    (panels_.*pack)(layer_.kernel, block, spare);
    return spare;
  }

  const Layer& layer_;
  Scheme scheme_;
  bool together_;
  Index parts_, chunk_images_, chunk_rows_;
  Panels<Scheme> panels_;
};
