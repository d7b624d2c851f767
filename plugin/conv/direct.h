// Convolution by im2col: one matrix product, in which each window is a row.
#pragma once

#include "conv/convolvers.h"
#include "gemm/driver.h"

namespace glufuse {

// A rectangle of pixels in one image of the output, and a range of panels of their channels.
struct Rectangle {
  size_t first_pixel;  // Its index among all the pixels of the output.
  size_t height, width;
  size_t first_panel, end_panel;
};

class Direct final : public Convolver {
 public:
  Direct(const Filters& filters, const ConvLimits& limits, const InstructionSet& set);

  void Run(Context& context, const Convolution& convolution) const override;

  // Runs on the calling thread. For each pixel the scratch must hold its window and one panel of
  // sums.
  void RunRectangle(const Convolution& convolution, const Rectangle& part, float* scratch) const;

 private:
  bool IsInPlace(const Convolution& convolution) const;
  void Im2Col(const Convolution& convolution, size_t begin, size_t end, float* rows) const;
  void Im2ColRun(const Convolution& convolution, const PixelRun& run, float* rows) const;

  const ConvKernels& kernels_;
  RowEncoding encoding_;
  GemmLimits limits_;
  size_t K_, padded_K_;
  // A row takes an odd number of cache lines, so that the rows spread over the cache's sets.
  size_t row_floats_;
  AlignedFloats weights_;
  Matrix matrix_;
};

}  // namespace glufuse
