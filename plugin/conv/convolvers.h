// The three convolution methods. Each checks the node's workspace, whose sizes docs/workspace.md
// derives.
#pragma once

#include "conv/problem.h"

namespace glufuse {

// Up to this many output pixels, the time goes into reading the weights, of which Winograd's method
// has four times as many. So the direct method is used.
constexpr size_t kFewPixels = 25;
// A task of Winograd's method takes at most this many tiles at a time, whatever the plan allows.
constexpr size_t kMaxBlockTiles = 64;

struct ConvLimits {
  size_t pixels, worker_bytes, shared_bytes;
};

using MakeConvolver = std::unique_ptr<Convolver> (*)(const Filters&, const ConvLimits&,
                                                     const InstructionSet&);

// im2col: each window becomes a row of one matrix product.
std::unique_ptr<Convolver> MakeDirect(const Filters&, const ConvLimits&, const InstructionSet&);
// Winograd's method, for 3x3 windows of stride 1. It needs a quarter of the multiplications. The
// filters must outlive the result.
std::unique_ptr<Convolver> MakeWinograd(const Filters&, const ConvLimits&, const InstructionSet&);
// A depthwise convolution of one image, in which each channel has a filter of its own.
std::unique_ptr<Convolver> MakeDepthwise(const Filters&, const ConvLimits&, const InstructionSet&);

}  // namespace glufuse
