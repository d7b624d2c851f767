// The convolutions and pools.
#pragma once

#include "host/registry.h"

namespace glufuse {

OpDefinition ConvolutionOp();
OpDefinition CausalConvOp();
void AddPoolingOps(Registry& registry);

}  // namespace glufuse
