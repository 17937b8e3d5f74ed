// Which code computes a layer.
#pragma once

#include "channelwise.h"
#include "convolution.h"
#include "direct.h"
#include "identity.h"
#include "winograd.h"

// In the order of `OPERATIONS`.
enum class Operation { kConvolution, kDepthwise, kMaxPool, kIdentity };

template <class Use>
void with_operation(Operation operation, const Layer& layer, Use use) {
  if (operation == Operation::kDepthwise) return use(Channelwise<Depthwise>(layer));
  if (operation == Operation::kMaxPool) {
    if (MaxPool<4>::suits(layer)) return use(Channelwise<MaxPool<4>>(layer));
    return use(Channelwise<MaxPool<0>>(layer));
  }
  if (operation == Operation::kIdentity) return use(Identity{layer});
  if (Winograd<3>::suits(layer)) return use(Convolution<Winograd<3>>(layer));
  if (Winograd<5>::suits(layer)) return use(Convolution<Winograd<5>>(layer));
  if (Pointwise::suits(layer)) return use(Convolution<Pointwise>(layer));
  use(Convolution<Direct>(layer));
}
