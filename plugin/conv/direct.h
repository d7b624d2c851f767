// Convolution as one matrix product, in which each window is a row.
#pragma once

#include "conv/convolvers.h"
#include "gemm/driver.h"

namespace glufuse {

// Some lines of adjacent pixels in one image of the output, and some panels of their channels.
struct Rectangle {
  size_t first_pixel;  // among all the output's
  size_t height, width;
  size_t first_panel, end_panel;
};

class Direct final : public Convolver {
 public:
  Direct(const Filters& filters, const ConvLimits& limits, const InstructionSet& set);

  void Run(Context& context, const Convolution& convolution) const override;

  // On the calling thread. Each pixel takes a row of its window and a panel's sums in the scratch.
  void RunRectangle(const Convolution& convolution, const Rectangle& part, float* scratch) const;

 private:
  bool IsInPlace(const Convolution& convolution) const;
  void Gather(const Convolution& convolution, size_t begin, size_t end, float* rows) const;
  void GatherRun(const Convolution& convolution, const Stretch& run, float* rows) const;

  const ConvKernels& kernels_;
  Method method_;
  Limits limits_;
  size_t depth_, padded_depth_;
  size_t row_floats_;  // an odd number of cache lines, so that rows spread over the cache's sets
  AlignedFloats weights_;
  Matrix matrix_;
};

}  // namespace glufuse
