// What XLA calls. primitive.py describes the operands, and checks their shapes.
//
// Every array has a leading axis for a stack of layers, each with its own kernel. One that is
// absent or not wanted has no entries.

#include "operations.h"
#include "xla/ffi/api/ffi.h"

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
  const Team pool{threads.num_threads(), [&](auto task) { threads.Schedule(std::move(task)); }};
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
#pragma GCC visibility pop
