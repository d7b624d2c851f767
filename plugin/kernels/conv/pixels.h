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

enum class Residual { kNone, kAfterActivation, kBeforeActivation };

// Runs the epilogue on a strip of channels, along a line of pixels. An activation is one long
// dependency chain, so any further instruction in this loop delays the start of the next chain.
// `activate` takes a vector and its first channel.
template <size_t Vectors, Residual Added, class Function>
GLUFUSE_INLINE void FinishStrip(Function activate, const PixelEpilogue& f, size_t line,
                                size_t channel, size_t lanes) {
  const float* sums = f.sums.data + line * f.sums.line_stride + channel;
  const float* residual = Added == Residual::kNone
                              ? nullptr
                              : f.residual.data + line * f.residual.line_stride + channel;
  float* out = f.out.data + line * f.out.line_stride + channel;
  const float* bias = f.bias + channel;
  const size_t sum_step = f.sums.pixel_stride, added_step = f.residual.pixel_stride;
  const size_t out_step = f.out.pixel_stride, pixels = f.pixels;
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < Vectors * kLanes; i += kLanes) {
      Floats x = Read<Float32>(sums + pixel * sum_step + i, lanes) + Load<Floats>(bias + i);
      if constexpr (Added != Residual::kBeforeActivation) x = activate(x, channel + i);
      if constexpr (Added != Residual::kNone) {
        x += Read<Float32>(residual + pixel * added_step + i, lanes);
      }
      if constexpr (Added == Residual::kBeforeActivation) x = activate(x, channel + i);
      Write<Float32>(x, out + pixel * out_step + i, lanes);
    }
  }
}

// Covers the channels from `channel` on with ever narrower strips.
template <Residual Added, size_t Vectors = kPanelVectors, class Function>
GLUFUSE_INLINE void FinishLine(Function activate, const PixelEpilogue& f, size_t line,
                               size_t channel) {
  for (; channel + Vectors * kLanes <= f.channels; channel += Vectors * kLanes) {
    FinishStrip<Vectors, Added>(activate, f, line, channel, kLanes);
  }
  if (channel == f.channels) return;
  if constexpr (Vectors > 1) {
    FinishLine<Added, Vectors / 2>(activate, f, line, channel);
  } else {
    FinishStrip<1, Added>(activate, f, line, channel, f.channels % kLanes);
  }
}

template <class Function>
GLUFUSE_INLINE void FinishWith(Function activate, const PixelEpilogue& f) {
  for (size_t line = 0; line < f.lines; ++line) {
    if (!f.residual.data) {
      FinishLine<Residual::kNone>(activate, f, line, 0);
    } else if (f.activates_sum) {
      FinishLine<Residual::kBeforeActivation>(activate, f, line, 0);
    } else {
      FinishLine<Residual::kAfterActivation>(activate, f, line, 0);
    }
  }
}

// Each activation gets a function of its own, since one function for all is slow to compile. It
// prepares the activation itself: a function that is passed a vector returns without VZEROUPPER,
// which slows the SSE code of its callers.
template <size_t Row>
__attribute__((noinline)) void FinishLines(const Activation& activation, const PixelEpilogue& f) {
  WithActivationRow(
      activation, [&f](auto row, [[maybe_unused]] auto activate) GLUFUSE_INLINE_LAMBDA {
        if constexpr (decltype(row)::value == Row && !kActivations[Row].needs_value) {
          FinishWith([=](Floats x, size_t) GLUFUSE_INLINE_LAMBDA { return activate(x); }, f);
        }
      });
}

__attribute__((noinline)) void FinishWithSlopes(const PixelEpilogue& f) {
  const float* slopes = f.slopes;
  const auto activate = [=](Floats x, size_t channel) GLUFUSE_INLINE_LAMBDA {
    return Leak(x, Load<Floats>(slopes + channel));
  };
  FinishWith(activate, f);
}

void FinishPixels(const Activation& activation, const PixelEpilogue& f) {
  if (f.slopes) return FinishWithSlopes(f);
  WithActivationRow(activation, [&](auto row, auto) GLUFUSE_INLINE_LAMBDA {
    FinishLines<decltype(row)::value>(activation, f);
  });
}

void MultiplyGates(Grid<const float> gates, const PixelEpilogue& given) {
  const PixelEpilogue f = given;
  for (size_t line = 0; line < f.lines; ++line) {
    for (size_t pixel = 0; pixel < f.pixels; ++pixel) {
      const auto at = [&](auto grid) {
        return grid.data + line * grid.line_stride + pixel * grid.pixel_stride;
      };
      ForEachVector(f.channels, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        const Floats value = Read<Float32>(at(f.sums) + i, lanes) + Load<Floats>(f.bias + i);
        Floats x = Read<Float32>(at(gates) + i, lanes) * value;
        if (f.residual.data) x += Read<Float32>(at(f.residual) + i, lanes);
        Write<Float32>(x, at(f.out) + i, lanes);
      });
    }
  }
}

}  // namespace
}  // namespace glufuse
