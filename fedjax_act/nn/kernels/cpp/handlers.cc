// What XLA calls. primitive.py, contraction.py and threefry.py describe the operands.
//
// A layer's arrays have a leading axis for a stack of layers, each with its own kernel. One that is
// absent or not wanted has no entries.

#include "contraction.h"
#include "operations.h"
#include "shared_scan.h"
#include "threefry.h"
#include "xla/ffi/api/ffi.h"
#include "xla_team.h"

namespace ffi = xla::ffi;

namespace {

float* member_of(const ffi::AnyBuffer& stack, Index member) {
  const Index size = stack.element_count();
  return size ? stack.typed_data<float>() + size / stack.dimensions()[0] * member : nullptr;
}

using Numbers = ffi::Span<const int64_t>;

ffi::Error run(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
               bool backward, int64_t operation, int64_t activation, Numbers out, Numbers down,
               Numbers across) try {
  const Team pool = team_of(threads);
  const auto in = arguments.get<ffi::AnyBuffer>(0)->dimensions();
  for (Index member = 0; member < in[0]; member++) {
    size_t next_argument = 0, next_result = 0;
    auto argument = [&] {
      return member_of(*arguments.get<ffi::AnyBuffer>(next_argument++), member);
    };
    auto result = [&] { return member_of(**results.get<ffi::AnyBuffer>(next_result++), member); };

    Layer layer{};
    layer.images = in[1], layer.activation = Activation(activation);
    layer.in = {in[2], in[3], in[4]}, layer.out = {out[0], out[1], out[2]};
    layer.down = {down[0], down[1], down[2], down[3]};
    layer.across = {across[0], across[1], across[2], across[3]};
    for (auto array : {&layer.x, &layer.factor, &layer.offset, &layer.addend, &layer.kernel}) {
      *array = argument();
    }
    if (backward) {
      layer.y = argument();
      for (auto array : {&layer.dy, &layer.d_sums, &layer.d_squares}) *array = argument();
      for (auto array :
           {&layer.dx, &layer.d_factor, &layer.d_offset, &layer.d_addend, &layer.d_kernel}) {
        *array = result();
      }
    } else {
      for (auto array : {&layer.y, &layer.sums, &layer.squares}) *array = result();
    }
    with_operation(Operation(operation), layer,
                   [&](const auto& plan) { backward ? plan.backward(pool) : plan.forward(pool); });
  }
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "Out of memory for a layer's scratch."};
}

using Floats = ffi::Buffer<ffi::F32>;

// `axes` holds a `SharedAxis` for each outer axis, and then for the rows, depth and columns.
ffi::Error run_product(ffi::ThreadPool threads, Floats a, Floats b, ffi::Result<Floats> c,
                       Numbers axes) try {
  std::vector<SharedAxis> outer;
  for (size_t i = 0; i < axes.size(); i += 4) {
    outer.push_back({axes[i], axes[i + 1], axes[i + 2], axes[i + 3]});
  }
  const SharedAxis rows = outer.end()[-3], depth = outer.end()[-2], columns = outer.end()[-1];
  outer.resize(outer.size() - 3);
  const Contraction first{{a.typed_data(), 0, rows.in_a, depth.in_a},
                          {b.typed_data(), 0, depth.in_b, columns.in_b},
                          {c->typed_data(), 0, rows.in_c},
                          rows.size,
                          depth.size,
                          columns.size};
  contract_filled_rows(team_of(threads), first, outer);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "Out of memory for a product's scratch."};
}

using WordBuffer = ffi::Buffer<ffi::U32>;

ffi::Error run_threefry(WordBuffer keys, WordBuffer starts, ffi::Result<WordBuffer> hashes,
                        int64_t count, bool as_keys) {
  const Index words = as_keys ? 2 * count : count;
  for (size_t i = 0; i < starts.element_count(); i++) {
    hash_counters(keys.typed_data() + 2 * i, starts.typed_data()[i], count, as_keys,
                  hashes->typed_data() + i * words);
  }
  return ffi::Error::Success();
}

ffi::Error run_copy(ffi::AnyBuffer from, ffi::Result<ffi::AnyBuffer> to) {
  std::memcpy(to->untyped_data(), from.untyped_data(), from.size_bytes());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(fedjax_act_layer, run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<bool>("backward")
                                  .Attr<int64_t>("operation")
                                  .Attr<int64_t>("activation")
                                  .Attr<Numbers>("out")
                                  .Attr<Numbers>("down")
                                  .Attr<Numbers>("across"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fedjax_act_product, run_product,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<Numbers>(
        "axes"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fedjax_act_threefry, run_threefry,
                              ffi::Ffi::Bind()
                                  .Arg<WordBuffer>()
                                  .Arg<WordBuffer>()
                                  .Ret<WordBuffer>()
                                  .Attr<int64_t>("count")
                                  .Attr<bool>("as_keys"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fedjax_act_copy, run_copy,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
#pragma GCC visibility pop
