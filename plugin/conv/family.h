// The convolutions, and the pools and normalizations between them.
#pragma once

#include "conv/filters.h"
#include "conv/window.h"
#include "host/registry.h"

namespace glufuse {

constexpr int64_t kMaxSharedBytes = int64_t{1} << 46;
// A group normalization divides an image into at most this many bands, each with its own sums.
constexpr size_t kMaxNormBands = 64;

// Makes filters from a node's first two inputs, for an op whose weights are not stored in panels.
using PackFilters = Filters (*)(const Tensor&, const Tensor&, const Window&);

OpDefinition ConvolutionOp(PackFilters pack = nullptr);
OpDefinition GroupNormOp();
OpDefinition CausalConvOp();
OpDefinition ReorderOp();
void AddPoolingOps(Registry& registry);

}  // namespace glufuse
