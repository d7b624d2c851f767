// Describes one run of a convolution. Its input is read in place, from slices of several tensors.
#pragma once

#include <memory>

#include "conv/window.h"
#include "kernels/activations.h"
#include "kernels/conv/table.h"
#include "kernels/dispatch.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(ConvKernels, conv)

constexpr size_t kMaxImages = 8;
constexpr int64_t kMaxUpsampling = 1024;
constexpr size_t kLineFloats = kCacheLine / sizeof(float);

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

// out = activation(convolution(concatenated images * gate) + bias) + residual
struct Convolution {
  size_t Pixels() const { return batches * window.OutputArea(); }

  // Describes the epilogue for `count` channels from `channel` on, at `pixels` pixels from `pixel`
  // on.
  PixelEpilogue EpilogueAt(Grid<const float> sums, size_t pixel, size_t pixels, size_t channel,
                           size_t count) const {
    const size_t step = residual.pixel_stride, side = window.x.output;
    const float* added = residual.data ? residual.data + pixel * step + channel : nullptr;
    const Grid<float> to{out + pixel * out_channels + channel, out_channels, side * out_channels};
    return {sums, bias + channel, {added, step, side * step}, to, count, pixels};
  }

  ImageSlice images[kMaxImages];
  size_t image_count = 0;
  const float* gate = nullptr;  // A factor for each channel of each batch entry, or null.
  size_t gate_stride = 0;
  size_t batches = 0, channels = 0;
  Window window;
  size_t out_channels = 0;  // N, in terms of a matrix product.
  const float* bias = nullptr;
  Activation activation;
  ImageSlice residual;  // It has no data, or else as many pixels as the output.
  float* out = nullptr;
};

// A node's weights, as [out_channels][channels of a group][kernel height][kernel width].
struct Filters {
  float At(size_t column, size_t channel, size_t tap) const {
    return data[(column * channels + channel) * area + tap] * scales[column];
  }

  const float *data, *scales;
  size_t out_channels, channels, area;
};

// An array of floats that is aligned to a cache line and filled with zeros.
class AlignedFloats {
 public:
  explicit AlignedFloats(size_t count) : lines_(CeilDiv(count * sizeof(float), kCacheLine)) {}
  float* data() { return reinterpret_cast<float*>(lines_.data()); }
  const float* data() const { return reinterpret_cast<const float*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

// One convolution method, which holds the weights in the form that it needs.
class Convolver {
 public:
  virtual ~Convolver() = default;
  virtual void Run(Context& context, const Convolution& convolution) const = 0;
};

}  // namespace glufuse
