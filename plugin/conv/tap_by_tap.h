// Convolution as one matrix product for each tap, whose rows are only the windows that have this
// tap inside the image. On a tiny image that saves most of the work, since the rest is padding.
#pragma once

#include "conv/convolvers.h"

namespace glufuse {

// One run of the method.
class TapByTap {
 public:
  TapByTap(const Filters& filters, const Convolution& convolution, const ConvLimits& limits,
           const InstructionSet& set);

  // Estimates the run's time, in multiply-adds. It is infinite if the method cannot be used.
  double Cost() const;
  void Run(Context& context) const;

 private:
  struct Block;

  size_t PixelFloats() const;
  void Gather(const Block& block, bool copies) const;
  void CopyRows(size_t batch, size_t line, Taps windows, size_t column, float* to) const;
  void Multiply(const Block& block, size_t panel) const;

  const Filters& filters_;
  const Convolution& convolution_;
  const ConvKernels& kernels_;
  const FloatKernels& floats_;
  size_t row_floats_;
  size_t max_pixels_;  // of a block
};

}  // namespace glufuse
