// The steps of convolutions and pools on channels-last pixels, as a table for each instruction set.
// All strides count floats.
#pragma once

#include "kernels/gemm/table.h"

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
  bool activates_sum = false;  // Whether the residual is added before the activation instead.
  // A LeakyReLU's slope for each channel, padded like the bias, or null to use its one slope.
  const float* slopes = nullptr;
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

// Eight sums, a row of up to seven weights and one pixel fit in 16 registers.
constexpr size_t kSlidingPixels = 8;

// A part of a line of a depthwise convolution's output, whose windows have adjacent taps.
struct WindowLine {
  // It starts at the first pixel of the first row that the windows read.
  Grid<const float> image;
  Grid<const float> weights;  // It starts at the taps of that row.
  size_t rows;                // The taps that lie inside the image.
  ptrdiff_t left;             // Where the first window starts. It is negative in the padding.
  size_t width;               // of the image
  const float* bias;          // padded to kPanelColumns, or null
  size_t channels, pixels;
  float* out;
  // The first pixels that only the next call reads and writes, or 0 to prefetch nothing.
  uintptr_t next_read, next_write;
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

// The products of all 36 points for one chunk of K, with filters that are not yet transformed.
struct FewTiles {
  const float* taps;  // [tap][k][column]
  size_t tap_stride, k_count, columns;
  const float* points;
  size_t tiles, tile_stride, point_stride;
  float* sums;  // [point][tile][column]
  size_t sum_stride;
  bool accumulate;
  const float* next_taps;  // to prefetch
};

// A tile that reads pixels in place has a pointer to each, and x86 has no registers for more.
constexpr size_t kMaxTilePixels = 8;

// A tap that lies inside the image for some pixels of a block of the output.
struct LiveTap {
  uint64_t pixels;  // one bit for each
  size_t index;     // among the filter's taps
  size_t distance;  // from a window's first tap, in pixels of the input
};

// A pass over some pixels takes a panel of filters, and with it a last one that is at most half
// full.
constexpr size_t kHalfPanel = kPanelColumns / 2, kMaxPassFilters = kPanelColumns + kHalfPanel;

// totals[pixel][column] += the products of these taps, for one pass over one block of pixels.
struct TapProducts {
  const LiveTap* taps;
  size_t tap_count;
  // For each pixel, the index in the image of its window's first tap. In the padding, it is where
  // that tap would be if the lines went on, and may wrap around.
  const size_t* origins;
  const float* image;
  size_t pixel_stride, channels;
  const float* weights;             // [tap][channel][column]
  size_t tap_stride, panel_stride;  // of the weights
  size_t columns;
  float* totals;  // [pixel][kMaxPassFilters]
};

// A line of up to this many pixels has too few sums to keep the FMA units busy.
constexpr size_t kMaxShortLine = 3;

enum class LineKind {
  // The whole line has at most kMaxShortLine pixels. Only then does a tile sum in several chains,
  // so that a result does not depend on its place in the line.
  kShort,
  kCached,    // The input is small enough to be in the cache still.
  kStreamed,  // A tall tile prefetches the next one's pixels.
};

// Some channels of the input. The grid starts at the first row that the windows read, and has a
// line for each row of taps.
struct LineSource {
  Grid<const float> image;
  size_t channels;
};

// The products of adjacent windows in one line of the output.
struct LineProducts {
  const LineSource* sources;
  size_t source_count;
  bool has_adjacent_taps;   // Whether a window's row lies together, in the only source.
  size_t rows, columns;     // The taps that count. The others lie in the padding.
  size_t stride, dilation;  // in pixels
  size_t left;              // The first window's first tap. Before the image, it wraps around.
  size_t width;             // of the image
  const float* zeros;       // one pixel of the padding
  const float* weights;     // [tap][channel][column], from the first of those taps on
  size_t row_stride, panel_stride;  // of the weights
  size_t filters, pixels;
  LineKind kind;
  float* sums;  // [pixel][kMaxPassFilters]
  // If it is set, the results go there and not to `sums`. The filters must then fill half panels.
  Destination destination;
  Grid<const float> residual;  // What to prefetch for the epilogue. Its data may be null.
};

// The one-dimensional method takes a filter's taps in groups of three, and at most this many.
constexpr size_t kMaxTapGroups = 11;

// Some channels of the pixels along one axis that the four windows of a tile read, for several
// tiles that have the same padding.
struct LinePixels {
  // Those of the first tile. They are null in the padding.
  const float* pixels[kMaxTapGroups * kFilterSide + kTileSide - 1];
  size_t tiles;
  const size_t* distances;  // from the first tile to each, in pixels
  size_t pixel_stride;
  size_t groups;
  size_t middle[2];  // This and the rest are as in PatchPixels.
  size_t channels;
  const float *peak_weights, *usual_weights;
};

// Where the input transform writes the points of some tiles.
struct TilePoints {
  float* data;
  size_t tile_stride, point_stride;
};

// The largest magnitudes times those factors. A NaN counts as the largest.
struct Magnitudes {
  float patch, middle[kMiddlePixels];
};

// Adds up (x - origin) and its square for each channel of some adjacent pixels.
struct PixelMoments {
  const float* x;
  const float* origin;  // one pixel
  size_t channels, pixels;
  double *sums, *squares;  // padded to a cache line of floats
};

// out = (x - means) * factors, with a mean and a factor for each channel.
struct PixelScaling {
  const float* x;
  const float *means, *factors;  // padded to a cache line
  size_t channels, pixels;
  float* out;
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

// to[column][row] = from[row][column]. It may be a part of a larger matrix, but a side that
// is shorter than a cache line must be whole.
struct Transposition {
  const float* from;
  size_t from_stride;
  float* to;
  size_t to_stride;
  size_t rows, columns;
};

struct ConvKernels {
  void (*copy)(const PixelCopy&);
  void (*finish)(const Activation&, const PixelEpilogue&);
  // The second half of a GLU: out = gates * (sums + bias) + residual.
  void (*multiply_gates)(Grid<const float> gates, const PixelEpilogue&);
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
  // The same two transforms along one axis, for several tiles. Each group of taps has six points of
  // its own, and each tile its own magnitudes.
  void (*winograd_line_input)(const LinePixels&, const TilePoints&, size_t group_stride,
                              Magnitudes*);
  void (*winograd_line_output)(const float* points, size_t stride, size_t channels, size_t tiles,
                               float* pixels);
  // The filter transform, from `count` weights of each of 3x3 taps to one row of six points. Row 0
  // reads only the first three taps, and is also the transform along one axis.
  void (*winograd_filters)(const float* const* taps, size_t row, size_t count, float* points,
                           size_t stride);
  // It transforms the filters in registers, which pays for up to `max_few_tiles` tiles. Its sums
  // are those of winograd_filters and the matrix product.
  void (*winograd_few_tiles)(const FewTiles&);
  size_t max_few_tiles;
  void (*multiply_taps)(const TapProducts&);
  void (*multiply_line)(const LineProducts&);
  void (*add_moments)(const PixelMoments&);
  void (*scale)(const PixelScaling&);
  void (*sum_taps)(const Activation&, const TapSum&);
  void (*transpose)(const Transposition&);
};

}  // namespace glufuse
