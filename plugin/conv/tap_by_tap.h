// Convolution as one matrix product for each tap, whose rows are only the windows that have this
// tap inside the image. On a tiny image that saves most of the work, since the rest is padding. The
// pixels are read in place, so a run needs no scratch and starts quickly.
#pragma once

#include "conv/convolvers.h"

namespace glufuse {

// One run of the method.
class TapByTap {
 public:
  TapByTap(const Filters& filters, const Convolution& convolution, const InstructionSet& set);

  // Estimates the run's time, in multiply-adds. It is infinite if the method cannot be used.
  double Cost(const ConvLimits& limits) const;
  // `cost` is that estimate, which decides whether threads pay.
  void Run(Context& context, double cost) const;

 private:
  struct Block;

  bool Applies(const ConvLimits& limits) const;
  void List(size_t first, Block& block) const;
  void Multiply(const Block& block, size_t pass, size_t columns) const;

  const Filters& filters_;
  const Convolution& convolution_;
  const ConvKernels& kernels_;
  size_t block_pixels_;
};

}  // namespace glufuse
