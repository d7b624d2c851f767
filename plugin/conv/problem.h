// Describes one run of a convolution. Its input is read in place, from slices of several tensors.
#pragma once

#include <memory>

#include "conv/filters.h"
#include "conv/window.h"
#include "kernels/activations.h"
#include "kernels/conv/table.h"
#include "kernels/dispatch.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(ConvKernels, conv)

constexpr size_t kMaxImages = 8;
constexpr int64_t kMaxUpsampling = 1024;
// A convolution with fewer multiply-adds stays on the calling thread. This is less than a product
// needs, since each thread mostly reads the pixels that it wrote in the layer before.
constexpr size_t kMinParallelConvWork = 1 << 18;

// Some channels of a tensor, with each pixel repeated `upsampling` times along both sides.
struct ImageSlice {
  // Views all of a channels-last tensor. A batch of one broadcasts.
  static ImageSlice Of(const Tensor& tensor);

  const float* At(size_t batch, size_t y, size_t x) const {
    if (upsampling > 1) y /= upsampling, x /= upsampling;
    return data + batch * batch_stride + y * line_stride + x * pixel_stride;
  }

  const float* data = nullptr;
  size_t channels = 0;
  size_t pixel_stride = 0, line_stride = 0, batch_stride = 0;
  size_t upsampling = 1;
};

// Lines of pixels of the output. The pixels of a line are `step` apart. A single line with a step
// of 1 may run on through the rows of the image, and into the next image.
struct Rectangle {
  size_t first_pixel;  // Its index among all the pixels of the output.
  size_t width, height = 1, step = 1;
};

// out = activation(convolution(concatenated images * gate) + bias) + residual
struct Convolution {
  size_t Pixels() const { return batches * window.OutputArea(); }

  // Whether the taps of a window's row lie together in this image, as they do in the filters.
  bool HasAdjacentTaps(const ImageSlice& image) const {
    return image.pixel_stride == channels && image.channels == channels && image.upsampling == 1 &&
           window.x.dilation == 1 && !gate;
  }

  // A small result and its input are still in the caches.
  bool PaysToPrefetch() const { return Pixels() * out_channels >= 1 << 19; }
  // Prefetches the memory that Finish will touch.
  void Prefetch(const Rectangle& pixels, size_t column, size_t count) const;
  // Returns the epilogue from this pixel and column on, if a microkernel can run it.
  Destination DestinationOf(size_t pixel, size_t column) const;
  // Runs the epilogue on the sums of `count` columns from `column` on, and may overwrite them.
  void Finish(const ConvKernels& kernels, Grid<float> sums, const Rectangle& pixels, size_t column,
              size_t count) const;

  SmallVector<ImageSlice, 2> images;  // at most kMaxImages
  const float* gate = nullptr;        // A factor for each channel of each batch entry, or null.
  size_t gate_stride = 0;
  size_t batches = 0, channels = 0;
  Window window;
  size_t out_channels = 0;
  const float* bias = nullptr;  // for each column of the filters
  Activation activation;
  const float* slopes = nullptr;  // as in PixelEpilogue
  bool activates_sum = false;     // as in PixelEpilogue
  bool is_glu = false;            // as in Filters
  // It has no data, as many pixels as the output, or one for each image and a pixel_stride of 0.
  ImageSlice residual;
  float* out = nullptr;
};

// Computes the convolutions of one node.
class Convolver {
 public:
  virtual ~Convolver() = default;
  virtual void Run(Context& context, const Convolution& convolution) const = 0;
};

}  // namespace glufuse
