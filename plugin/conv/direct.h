// Convolution by im2col: one matrix product, in which each window is a row.
#pragma once

#include "conv/convolvers.h"
#include "gemm/driver.h"

namespace glufuse {

// One run of the direct method. It leaves out the taps at either end of the filters that lie in the
// padding of every window, as most do on a thin or tiny image.
class Direct {
 public:
  Direct(const Filters& filters, const Convolution& convolution, const InstructionSet& set);

  // A row takes an odd number of cache lines, so that the rows spread over the cache's sets.
  static size_t RowFloats(size_t K) { return RoundUp(K, kLineFloats) | kLineFloats; }
  // The scratch that RunRectangle needs for each pixel: its window, and one panel of sums.
  size_t PixelBytes() const { return (row_floats_ + kPanelColumns) * sizeof(float); }
  // Estimates the run's time, in multiply-adds.
  double Cost() const;
  GemmShape ProductShape() const;

  void Run(Context& context, const GemmLimits& limits) const;

  // Computes the panels [begin, end) on the calling thread. The scratch holds `capacity` pixels.
  void RunRectangle(const Rectangle& part, size_t begin, size_t end, float* scratch,
                    size_t capacity) const;

 private:
  bool IsInPlace() const;
  void Im2Col(size_t begin, size_t end, float* rows) const;
  void Im2ColRun(const PixelRun& run, float* rows) const;

  const Convolution& convolution_;
  const ConvKernels& kernels_;
  RowEncoding encoding_;
  Taps taps_;  // counted row by row
  size_t K_, padded_K_, row_floats_;
  Matrix matrix_;
};

}  // namespace glufuse
