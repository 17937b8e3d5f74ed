// A convolution and its gradients, as matrix products on chunks that stay in the cache.
//
// A scheme gathers the input at each of its places into a row of `kPositions` matrices. Those are
// multiplied by the kernel's panels, and the scheme scatters the products to the output.
//
// Usually the images are cut into parts, each of which one thread takes through all of that. A
// kernel that is large beside its images is the greater cost, so there the threads work on one
// chunk together and share out the panels, each of which is made only as it is needed.
#pragma once

#include "band.h"
#include "panels.h"
#include "threads.h"

template <class Scheme>
class Convolution {
 public:
  explicit Convolution(const Layer& layer) : layer_(layer), scheme_{layer} {
    const Index depth = scheme_.depth, features = layer.out.channels;
    const Index per_image = scheme_.down.count * scheme_.across.count;
    const Index all = layer.images * per_image, most_parts = std::min(layer.images, kMostParts);
    const Index per_place = kPositions * (depth + features);  // floats of scratch
    const Index weights = kPositions * depth * features;
    together_ = layer.images == 1 || (weights > kCachedFloats && all * per_place < 2 * weights);
    // An even number, since the number of threads usually is.
    parts_ = together_ ? 1 : std::clamp<Index>(all / kFewestInPart, 2, most_parts) / 2 * 2;

    const Index cached = std::clamp(kCachedFloats / per_place, kFewestInChunk, kMostInChunk);
    const Index places = together_ ? kMostInChunk : cached;
    chunk_images_ = std::clamp<Index>(places / per_image, 1, divide_up(layer.images, parts_));
    const Index bands = divide_up(scheme_.down.count, divide_up(places, scheme_.across.count));
    chunk_rows_ = divide_up(scheme_.down.count, bands);

    const Index most_depth = together_ && kPositions > 1 ? kPanelSide / 2 : kPanelSide;
    panels_ = {depth, features, std::min(most_depth, round_up(depth, kLanes)),
               std::min(kPanelSide, round_up(features, kLanes))};
  }

  void forward(const Team& pool) const {
    const Scratch packed(prepacked_floats());
    prepack(pool, packed, &Panels<Scheme>::pack);
    for_each_part(pool, [&](const Team& team, Index part) {
      const Workspace work(*this, false);
      for_each_chunk(part, [&](const Chunk& chunk) {
        for_each_image(team, chunk, work, [&](const Band& band, const Rows& rows, Index place) {
          scheme_.gather_input(band, rows, work.inputs.from(place, 0));
        });
        team.for_each(panels_.across(), [&](Index j) {
          const Scratch spare(panels_.floats());
          for (Index i = 0; i < panels_.down(); i++) {
            const Range depths = panels_.depths(i), columns = panels_.columns(j);
            multiply(work.inputs.from(0, depths.start),
                     panels_.upright(panel(packed, spare, i, j, &Panels<Scheme>::pack)),
                     work.outputs.from(0, columns.start), kPositions, chunk.places, depths.size,
                     columns.size, i > 0);
          }
        });
        for_each_image(team, chunk, work, [&](const Band&, const Rows& rows, Index place) {
          scheme_.scatter_output(rows, work.outputs.from(place, 0));
        });
      });
    });
  }

  void backward(const Team& pool) const {
    const Scratch packed(layer_.dx ? prepacked_floats() : 0);
    if (layer_.dx) prepack(pool, packed, &Panels<Scheme>::pack_turned);
    const SumOfParts d_kernel(layer_.d_kernel, Scheme::kTaps * panels_.depth * panels_.features,
                              parts_);
    for_each_part(pool, [&](const Team& team, Index part) {
      const Workspace work(*this, layer_.dx);
      const bool one_chunk =
          chunk_rows_ == scheme_.down.count && chunk_images_ * parts_ >= layer_.images;
      const Scratch running(layer_.d_kernel && !one_chunk ? all_panels_floats() : 0);
      for_each_chunk(part, [&](const Chunk& chunk) {
        for_each_image(team, chunk, work, [&](const Band& band, const Rows& rows, Index place) {
          scheme_.gather_input(band, rows, work.inputs.from(place, 0));
          scheme_.gather_output_gradient(rows, work.outputs.from(place, 0));
        });
        team.for_each(panels_.down(), [&](Index i) {
          const Scratch spare(panels_.floats());
          for (Index j = 0; j < panels_.across(); j++) {
            const Range depths = panels_.depths(i), columns = panels_.columns(j);
            const Matrices d_outputs = work.outputs.from(0, columns.start);
            if (layer_.d_kernel) {
              float* const sum = one_chunk ? spare : running + offset(i, j);
              multiply(work.inputs.from(0, depths.start).transposed(), d_outputs,
                       panels_.upright(sum), kPositions, depths.size, chunk.places, columns.size,
                       !chunk.first);
              if (chunk.last) panels_.unpack_gradient(sum, i, j, d_kernel.part(part));
            }
            if (layer_.dx) {
              multiply(d_outputs,
                       panels_.turned(panel(packed, spare, i, j, &Panels<Scheme>::pack_turned)),
                       work.d_inputs.from(0, depths.start), kPositions, chunk.places, columns.size,
                       depths.size, j > 0);
            }
          }
        });
        if (!layer_.dx) return;
        for_each_image(team, chunk, work, [&](const Band& band, const Rows& rows, Index place) {
          scheme_.scatter_input_gradient(band, rows, work.inputs.from(place, 0),
                                         work.d_inputs.from(place, 0));
        });
      });
    });
    d_kernel.add_up(pool);
  }

 private:
  static constexpr Index kPositions = Scheme::kPositions;
  static constexpr Index kCachedFloats = 64 * 1024, kPanelSide = 64, kMostParts = 32;
  static constexpr Index kFewestInChunk = 64, kMostInChunk = 256, kFewestInPart = 128;  // places

  using Pack = void (Panels<Scheme>::*)(const float*, Index, Index, float*) const;

  // Either several whole images, or some rows of one.
  struct Chunk {
    Rows rows;  // of its first image
    Index images, places;
    bool first, last;  // of its part
  };

  // One part's scratch. In the backward pass, `outputs` holds their gradient.
  struct Workspace {
    Band band;
    Index places;
    Scratch bands, input_memory, output_memory, d_input_memory;
    Matrices inputs, outputs, d_inputs;

    Workspace(const Convolution& plan, bool with_gradient)
        : band(plan.layer_, plan.scheme_.down, plan.scheme_.across, plan.chunk_rows_,
               with_gradient),
          places(plan.chunk_images_ * plan.chunk_rows_ * plan.scheme_.across.count),
          bands(Scheme::kUsesBand * plan.chunk_images_ * band.floats()),
          input_memory(kPositions * stride(plan.scheme_.input_pitch)),
          output_memory(kPositions * stride(plan.layer_.out.pitch())),
          d_input_memory(with_gradient * kPositions * stride(plan.scheme_.input_pitch)),
          inputs(matrices(input_memory, plan.scheme_.input_pitch)),
          outputs(matrices(output_memory, plan.layer_.out.pitch())),
          d_inputs(matrices(d_input_memory, plan.scheme_.input_pitch)) {}

    Index stride(Index pitch) const { return pitch_for(places * pitch); }
    Matrices matrices(float* memory, Index pitch) const { return {memory, stride(pitch), pitch}; }
  };

  template <class Work>
  void for_each_part(const Team& pool, Work work) const {
    if (together_) return work(pool, 0);
    const Team team = pool.size >= 2 * parts_ ? pool : Team();  // Threads without a part help.
    pool.for_each(parts_, [&](Index part) { work(team, part); });
  }

  template <class Work>
  void for_each_chunk(Index part, Work work) const {
    const Index start = layer_.images * part / parts_, end = layer_.images * (part + 1) / parts_;
    const Index rows = scheme_.down.count;
    for (Index image = start; image < end; image += chunk_images_) {
      const Index images = std::min(chunk_images_, end - image);
      for (Index row = 0; row < rows; row += chunk_rows_) {
        const Index last = std::min(rows, row + chunk_rows_);
        work(Chunk{{image, row, last},
                   images,
                   images * (last - row) * scheme_.across.count,
                   image == start && row == 0,
                   image + images == end && last == rows});
      }
    }
  }

  // `visit` gets an image's band, its rows, and the first of its places in the chunk.
  template <class Visit>
  void for_each_image(const Team& team, const Chunk& chunk, const Workspace& work,
                      Visit visit) const {
    team.for_each(chunk.images, [&](Index i) {
      visit(work.band.at(work.bands + Scheme::kUsesBand * i * work.band.floats()),
            Rows{chunk.rows.image + i, chunk.rows.first, chunk.rows.last},
            i * chunk.places / chunk.images);
    });
  }

  Index offset(Index i, Index j) const { return (i * panels_.across() + j) * panels_.floats(); }
  Index all_panels_floats() const { return offset(panels_.down(), 0); }
  Index prepacked_floats() const { return together_ ? 0 : all_panels_floats(); }

  void prepack(const Team& pool, float* packed, Pack pack) const {
    if (together_) return;
    pool.for_each(panels_.down() * panels_.across(), [&](Index number) {
      const Index i = number / panels_.across(), j = number % panels_.across();
      (panels_.*pack)(layer_.kernel, i, j, packed + offset(i, j));
    });
  }

  float* panel(float* packed, float* spare, Index i, Index j, Pack pack) const {
    if (!together_) return packed + offset(i, j);
    (panels_.*pack)(layer_.kernel, i, j, spare);
    return spare;
  }

  const Layer& layer_;
  Scheme scheme_;
  bool together_;
  Index parts_, chunk_images_, chunk_rows_;
  Panels<Scheme> panels_;
};
