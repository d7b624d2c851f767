#include "conv/problem.h"

#include "host/prefetch.h"

namespace glufuse {

ImageSlice ImageSlice::Of(const Tensor& tensor) {
  if (tensor.shape.size() != 4) {
    Fail("an input has the shape " + Describe(tensor.shape) + ", but needs rank 4");
  }
  const size_t channels = size_t(tensor.shape[3]), line = size_t(tensor.shape[2]) * channels;
  const size_t image = tensor.shape[0] == 1 ? 0 : size_t(tensor.shape[1]) * line;
  return {static_cast<const float*>(tensor.data), channels, channels, line, image};
}

void Convolution::Prefetch(const Rectangle& pixels, size_t column, size_t count) const {
  if (is_glu) column /= 2, count = std::min(kGluColumns, out_channels - column);
  const size_t bytes = count * sizeof(float);
  for (size_t line = 0; line < pixels.height; ++line) {
    size_t pixel = pixels.first_pixel + line * window.x.output;
    for (size_t i = 0; i < pixels.width; ++i, pixel += pixels.step) {
      PrefetchBytes<2, true>(out + pixel * out_channels + column, bytes);
      if (residual.data)
        PrefetchBytes<2>(residual.data + pixel * residual.pixel_stride + column, bytes);
    }
  }
}

Destination Convolution::DestinationOf(size_t pixel, size_t column) const {
  const bool rectifies =
      activation.kind == ActivationKind::kRelu && (activates_sum || !residual.data);
  const bool is_plain = !is_glu && (rectifies || activation.kind == ActivationKind::kNone);
  const bool lies_alike = !residual.data || residual.pixel_stride == out_channels;
  if (!is_plain || !lies_alike) return {};
  const size_t first = pixel * out_channels + column;
  return {out + first, residual.data ? residual.data + first : nullptr, out_channels,
          Affine{1, bias + column}, rectifies};
}

void Convolution::Finish(const ConvKernels& kernels, Grid<float> sums, const Rectangle& pixels,
                         size_t column, size_t count) const {
  const size_t first = pixels.first_pixel, side = window.x.output;
  const size_t channel = is_glu ? column / 2 : column;
  const float* added = residual.data;
  if (added && residual.pixel_stride == 0) {
    const size_t area = window.OutputArea(), left = area - first % area;
    if (pixels.width > left) {
      for (size_t done = 0, width = left; done < pixels.width; done += width, width = area) {
        Finish(kernels, {sums.data + done * sums.pixel_stride, sums.pixel_stride},
               {first + done, std::min(width, pixels.width - done)}, column, count);
      }
      return;
    }
    added += first / area * residual.batch_stride;
  }
  if (added) added += first * residual.pixel_stride + channel;
  PixelEpilogue epilogue = {
      .sums = {sums.data, sums.pixel_stride, sums.line_stride},
      .bias = bias + column,
      .residual = {added, pixels.step * residual.pixel_stride, side * residual.pixel_stride},
      .out = {out + first * out_channels + channel, pixels.step * out_channels,
              side * out_channels},
      .channels = is_glu ? std::min(kGluColumns, out_channels - channel) : count,
      .pixels = pixels.width,
      .lines = pixels.height,
      .activates_sum = activates_sum,
      .slopes = slopes ? slopes + channel : nullptr,
  };
  if (!is_glu) return kernels.finish(activation, epilogue);
  PixelEpilogue gates = epilogue;
  gates.residual.data = nullptr;
  gates.out = sums;
  kernels.finish(activation, gates);
  epilogue.sums.data += kGluColumns;
  epilogue.bias += kGluColumns;
  kernels.multiply_gates(gates.sums, epilogue);
}

}  // namespace glufuse
