// One run of a convolution. Its input is read where it lies, in slices of several tensors.
#pragma once

#include <memory>

#include "conv/window.h"
#include "kernels/conv/table.h"
#include "kernels/dispatch.h"

namespace glufuse {

constexpr size_t kMostPieces = 8;
constexpr size_t kLineFloats = kCacheLine / sizeof(float);

// Some channels of a tensor, with each pixel repeated `upsampling` times along both sides.
struct Piece {
  // All of a channels-last tensor. A batch of one broadcasts.
  static Piece Of(const Tensor& tensor);

  const float* At(size_t batch, size_t y, size_t x) const {
    if (upsampling > 1) y /= upsampling, x /= upsampling;
    return data + batch * batch_stride + y * line_stride + x * pixel_stride;
  }

  const float* data = nullptr;
  size_t channels = 0;
  size_t pixel_stride = 0, line_stride = 0, batch_stride = 0;
  size_t upsampling = 1;
};

// out = curve(convolution(pieces side by side, times gate) + bias) + residual
struct Convolution {
  size_t Pixels() const { return batches * window.OutputArea(); }

  // The last step, for `count` channels from `channel` on, at pixels from `pixel` on.
  Finishing FinishingAt(Grid<const float> sums, size_t pixel, size_t pixels, size_t channel,
                        size_t count) const {
    const size_t step = residual.pixel_stride, side = window.x.output;
    const float* added = residual.data ? residual.data + pixel * step + channel : nullptr;
    const Grid<float> to{out + pixel * width + channel, width, side * width};
    return {sums, bias + channel, {added, step, side * step}, to, count, pixels};
  }

  Piece pieces[kMostPieces];
  size_t piece_count = 0;
  const float* gate = nullptr;  // a factor for each channel of each batch entry, if any
  size_t gate_stride = 0;
  size_t batches = 0, channels = 0;
  Window window;
  size_t width = 0;  // the output's channels
  const float* bias = nullptr;
  Bend bend = {};
  Piece residual;  // with no data, or with the output's pixels
  float* out = nullptr;
};

// A node's weights: [width][channels of a group][kernel's height][kernel's width].
struct Filters {
  float At(size_t column, size_t channel, size_t tap) const {
    return data[(column * channels + channel) * area + tap] * scales[column];
  }

  const float *data, *scales;
  size_t width, channels, area;
};

// Floats that start on a cache line, and start as zeros.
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

// One way to convolve, with the weights in the form that it needs.
class Convolver {
 public:
  virtual ~Convolver() = default;
  virtual void Run(Context& context, const Convolution& convolution) const = 0;
};

}  // namespace glufuse
