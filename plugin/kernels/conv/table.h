// The steps of convolutions and pools on channels-last pixels, as a table for each instruction set.
// All strides count floats.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

// The values are those of a convolution's attribute `activation`.
enum class Curve { kNone = 0, kSwish = 1, kRelu = 2, kClip = 3, kHardSwish = 4, kSigmoid = 5 };

struct Bend {
  Curve curve;
  float alpha;      // of Swish
  float low, high;  // of Clip, and also set for no curve and for ReLU
};

// Lines of pixels, each with some adjacent channels.
template <class Float>
struct Grid {
  Float* data;
  size_t pixel_stride, line_stride = 0;
};

// out = curve(sums + bias) + residual. The sums may be the output itself.
struct Finishing {
  Grid<const float> sums;
  const float* bias;           // padded to kPanelColumns
  Grid<const float> residual;  // or with null data
  Grid<float> out;
  size_t channels, pixels, lines = 1;
};

// to = from * factors, or zeros if `from` is null.
struct PixelCopy {
  const float* from;
  size_t from_stride;
  float* to;
  size_t to_stride;
  size_t channels, pixels;
  const float* factors = nullptr;  // one for each channel
};

// Adjacent pixels of the output, whose windows all have the same taps inside the image.
struct WindowRun {
  Grid<const float> taps;     // of the first window
  Grid<const float> weights;  // for each tap, of a depthwise convolution
  size_t rows, columns;       // of taps
  size_t step;                // from one window to the next
  size_t channels, pixels;
  float* out;
  size_t out_stride;
  float divisor = 1;  // of an average
};

// A whole line of a depthwise convolution's output, whose windows have adjacent taps.
struct WindowLine {
  Grid<const float> image;    // from the first pixel of the first row that the windows meet
  Grid<const float> weights;  // from that row of taps
  size_t rows;                // of taps
  size_t before, width;       // the padding on the left, and the image's pixels
  size_t channels, pixels;
  float* out;
  uintptr_t next_read;  // the first pixel that only the next line meets, or 0 not to prefetch
};
using Slide = void (*)(const WindowLine&);

// Winograd's F(4x4, 3x3) on the points 0, +-kNear, +-kFar and infinity. These two lose less to
// rounding than 1 and 2, and their powers are exact.
constexpr size_t kPatchSide = 6, kTileSide = 4, kPatchPoints = kPatchSide * kPatchSide;
constexpr size_t kFilterSide = kPatchSide - kTileSide + 1;
constexpr float kNear = 0.625f, kFar = 1.5f;

constexpr size_t kMiddlePixels = 4;

// Some channels of a patch.
struct PatchPixels {
  const float* pixels[kPatchPoints];  // row by row
  size_t middle[kMiddlePixels];       // indices of pixels, of which every window holds one
  size_t channels;
  // Positive factors for each channel, padded with a vector: for all pixels, and for the middle
  // ones.
  const float *peak_weights, *usual_weights;
};

// The largest magnitudes times those factors. A NaN counts as the largest.
struct Magnitudes {
  float patch, middle[kMiddlePixels];
};

struct ConvKernels {
  void (*copy)(const PixelCopy&);
  void (*finish)(const Bend&, const Finishing&);
  void (*depthwise)(const WindowRun&);
  // For windows that are this wide and this far apart, or null if `depthwise` has to do.
  Slide (*slide_for)(size_t side, size_t stride);
  void (*maximum)(const WindowRun&);
  void (*average)(const WindowRun&);
  // From a patch's pixels to its points. It also raises the magnitudes to those that it meets.
  void (*to_points)(const PatchPixels&, float* points, size_t stride, Magnitudes&);
  // From a panel's sums at each point to a tile's pixels, each with kPanelColumns.
  void (*to_pixels)(const float* points, size_t stride, size_t channels, float* pixels);
};

}  // namespace glufuse
