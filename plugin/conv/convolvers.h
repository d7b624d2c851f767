// The ways to convolve. Each checks the node's workspace; docs/workspace.md derives the sizes.
#pragma once

#include "conv/problem.h"

namespace glufuse {

struct ConvLimits {
  size_t pixels, worker_bytes, shared_bytes;
};

using MakeConvolver = std::unique_ptr<Convolver> (*)(const Filters&, const ConvLimits&,
                                                     const InstructionSet&);

// Each window becomes a row of one matrix product.
std::unique_ptr<Convolver> MakeDirect(const Filters&, const ConvLimits&, const InstructionSet&);
// 3x3 windows of stride 1, with a quarter of the multiplications. The filters must outlive it.
std::unique_ptr<Convolver> MakeWinograd(const Filters&, const ConvLimits&, const InstructionSet&);
// One piece, each of whose channels has a filter of its own.
std::unique_ptr<Convolver> MakeDepthwise(const Filters&, const ConvLimits&, const InstructionSet&);

}  // namespace glufuse
