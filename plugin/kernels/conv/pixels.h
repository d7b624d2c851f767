// Copies pixels, and runs the epilogue of a convolution.
#pragma once

#include "kernels/activations.h"
#include "kernels/conv/table.h"

namespace glufuse {
namespace {

void CopyPixels(const PixelCopy& copy) {
  const auto each = [copy](auto value) GLUFUSE_INLINE_LAMBDA {
    const auto move = [&](size_t pixel, size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      Write<Float32>(value(pixel, i, lanes), copy.to + pixel * copy.to_stride + i, lanes);
    };
    if (copy.channels < kLanes) {
      for (size_t pixel = 0; pixel < copy.pixels; ++pixel) move(pixel, 0, copy.channels % kLanes);
      return;
    }
    // The last vector overlaps the one before it, which is faster than a partial vector.
    const size_t last = copy.channels - kLanes;
    for (size_t pixel = 0; pixel < copy.pixels; ++pixel) {
      for (size_t i = 0; i < last; i += kLanes) move(pixel, i, kLanes);
      move(pixel, last, kLanes);
    }
  };
  const auto read = [copy](size_t pixel, size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    return Read<Float32>(copy.from + pixel * copy.from_stride + i, lanes);
  };
  if (!copy.from) return each([](size_t, size_t, size_t) { return Floats{}; });
  if (!copy.factors) return each(read);
  each([=](size_t pixel, size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    return read(pixel, i, lanes) * Read<Float32>(copy.factors + i, lanes);
  });
}

// Runs the epilogue on a strip of channels, along a line of pixels. An activation is one long
// dependency chain, so any further instruction in this loop delays the start of the next chain.
template <size_t Vectors, bool AddsResidual, class Function>
GLUFUSE_INLINE void FinishStrip(Function activate, const PixelEpilogue& f, size_t line,
                                size_t channel, size_t lanes) {
  const float* sums = f.sums.data + line * f.sums.line_stride + channel;
  const float* residual =
      AddsResidual ? f.residual.data + line * f.residual.line_stride + channel : nullptr;
  float* out = f.out.data + line * f.out.line_stride + channel;
  const float* bias = f.bias + channel;
  const size_t sum_step = f.sums.pixel_stride, added_step = f.residual.pixel_stride;
  const size_t out_step = f.out.pixel_stride, pixels = f.pixels;
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < Vectors * kLanes; i += kLanes) {
      Floats x =
          activate(Read<Float32>(sums + pixel * sum_step + i, lanes) + Load<Floats>(bias + i));
      if constexpr (AddsResidual) x += Read<Float32>(residual + pixel * added_step + i, lanes);
      Write<Float32>(x, out + pixel * out_step + i, lanes);
    }
  }
}

// Covers the channels from `channel` on with ever narrower strips.
template <bool AddsResidual, size_t Vectors = kPanelVectors, class Function>
GLUFUSE_INLINE void FinishLine(Function activate, const PixelEpilogue& f, size_t line,
                               size_t channel) {
  for (; channel + Vectors * kLanes <= f.channels; channel += Vectors * kLanes) {
    FinishStrip<Vectors, AddsResidual>(activate, f, line, channel, kLanes);
  }
  if (channel == f.channels) return;
  if constexpr (Vectors > 1) {
    FinishLine<AddsResidual, Vectors / 2>(activate, f, line, channel);
  } else {
    FinishStrip<1, AddsResidual>(activate, f, line, channel, f.channels % kLanes);
  }
}

// Each activation gets a function of its own, since one function for all is slow to compile. It
// prepares the activation itself: a function that is passed a vector returns without VZEROUPPER,
// which slows the SSE code of its callers.
template <size_t Row>
__attribute__((noinline)) void FinishLines(const Activation& activation, const PixelEpilogue& f) {
  WithActivationRow(activation,
                    [&f](auto row, [[maybe_unused]] auto activate) GLUFUSE_INLINE_LAMBDA {
                      if constexpr (decltype(row)::value == Row && !kActivations[Row].needs_value) {
                        for (size_t line = 0; line < f.lines; ++line) {
                          f.residual.data ? FinishLine<true>(activate, f, line, 0)
                                          : FinishLine<false>(activate, f, line, 0);
                        }
                      }
                    });
}

void FinishPixels(const Activation& activation, const PixelEpilogue& f) {
  WithActivationRow(activation, [&](auto row, auto) GLUFUSE_INLINE_LAMBDA {
    FinishLines<decltype(row)::value>(activation, f);
  });
}

}  // namespace
}  // namespace glufuse
