// Convolution along the lines of the output. A register tile takes a few adjacent windows through
// all their taps, and reads the pixels in place. So a run needs no scratch and starts quickly. That
// suits a strip of pixels, and any layer whose weights stay in the cache.
#pragma once

#include "conv/convolvers.h"

namespace glufuse {

// One run of the method.
class LineByLine {
 public:
  // `zeros` is one pixel of the padding.
  LineByLine(const Filters& filters, const Convolution& convolution, const float* zeros,
             const InstructionSet& set);

  // Estimates the run's time, in multiply-adds. It is infinite if the method cannot be used.
  double Cost(const ConvLimits& limits) const;
  void Run(Context& context) const;

 private:
  struct Block;

  size_t WindowValues() const;
  size_t MaxBlockPixels() const;
  bool IsParallel() const;
  size_t BlocksInLine() const;
  bool Applies(const ConvLimits& limits) const;
  void RunItems(size_t begin, size_t end) const;
  void FindSources(Block& block) const;
  LineKind Kind() const;
  Grid<const float> ResidualToPrefetch(size_t pixel, size_t column) const;
  void Multiply(const Block& block, size_t pass) const;

  const Filters& filters_;
  const Convolution& convolution_;
  const float* zeros_;
  const ConvKernels& kernels_;
  // If each window is one pixel of the input, the lines are joined into one.
  size_t batches_;
  Axis y_, x_;
  Taps columns_;  // the live taps of a row
  size_t passes_;
};

}  // namespace glufuse
