// The steps of convolutions and pools on channels-last pixels, as a table for each instruction set.
// All strides count floats.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

struct Activation;

// Lines of pixels, each of which has some adjacent channels.
template <class Float>
struct Grid {
  Float* data;
  size_t pixel_stride, line_stride = 0;
};

// out = activation(sums + bias) + residual. The sums may be the output itself.
struct PixelEpilogue {
  Grid<const float> sums;
  const float* bias;           // padded to kPanelColumns
  Grid<const float> residual;  // Its data is null if there is no residual.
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
  Grid<const float> taps;     // The taps of the first window.
  Grid<const float> weights;  // The weights of each tap, in a depthwise convolution.
  size_t rows, columns;       // The taps that lie inside the image.
  size_t step;                // The distance from one window to the next.
  size_t channels, pixels;
  float* out;
  size_t out_stride;
  float divisor = 1;  // What an average divides by.
};

// A whole line of a depthwise convolution's output, whose windows have adjacent taps.
struct WindowLine {
  // It starts at the first pixel of the first row that the windows read.
  Grid<const float> image;
  Grid<const float> weights;  // It starts at the taps of that row.
  size_t rows;                // The taps that lie inside the image.
  size_t before, width;       // The padding on the left, and the width of the image.
  size_t channels, pixels;
  float* out;
  // The first pixel that only the next line reads, or 0 to prefetch nothing.
  uintptr_t next_read;
};
using Slide = void (*)(const WindowLine&);

// Winograd's F(4x4, 3x3) on the points 0, +-kNear, +-kFar and infinity. These lose less to rounding
// than the usual 1 and 2, and their powers are exact in float32.
constexpr size_t kPatchSide = 6, kTileSide = 4, kPatchPoints = kPatchSide * kPatchSide;
constexpr size_t kFilterSide = kPatchSide - kTileSide + 1;
constexpr float kNear = 0.625f, kFar = 1.5f;

constexpr size_t kMiddlePixels = 4;

// Some channels of a patch.
struct PatchPixels {
  const float* pixels[kPatchPoints];  // row by row
  // The indices of the middle pixels. Every window holds one of them.
  size_t middle[kMiddlePixels];
  size_t channels;
  // Positive factors for each channel, followed by one vector of padding. The peak weights apply to
  // all pixels, and the usual weights to the middle ones.
  const float *peak_weights, *usual_weights;
};

// The largest magnitudes times those factors. A NaN counts as the largest.
struct Magnitudes {
  float patch, middle[kMiddlePixels];
};

// The longest state of a causal convolution, in tokens.
constexpr size_t kMaxCausalState = 15;

// out[i] = activation(bias + the sum of inputs[tap][i] * weights[tap]), for i up to `count`.
struct TapSum {
  const float* inputs[kMaxCausalState + 1];
  size_t taps;
  const float *weights, *bias;  // The bias may be null.
  size_t weight_stride;         // from one tap to the next
  // Whether all i share the first weight and bias. Otherwise each is the next channel.
  bool is_one_channel;
  size_t count;
  float* out;
};

struct ConvKernels {
  void (*copy)(const PixelCopy&);
  void (*finish)(const Activation&, const PixelEpilogue&);
  void (*depthwise)(const WindowRun&);
  // Returns the kernel for windows of this width and stride, or null if `depthwise` must be used.
  Slide (*slide_for)(size_t side, size_t stride);
  void (*maximum)(const WindowRun&);
  void (*average)(const WindowRun&);
  // The input transform, from a patch's pixels to its points. It also raises the magnitudes to the
  // largest that it reads.
  void (*winograd_input)(const PatchPixels&, float* points, size_t stride, Magnitudes&);
  // The output transform, from a panel's sums at each point to a tile's pixels, each of which has
  // kPanelColumns channels.
  void (*winograd_output)(const float* points, size_t stride, size_t channels, float* pixels);
  void (*sum_taps)(const Activation&, const TapSum&);
};

}  // namespace glufuse
