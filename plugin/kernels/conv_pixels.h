// Copying pixels, and turning their sums into results.
#pragma once

#include "kernels/activations.h"
#include "kernels/conv_table.h"

namespace glufuse {
namespace {

void CopyPixels(const PixelCopy& copy) {
  const auto each = [copy](auto value) GLUFUSE_INLINE_LAMBDA {
    for (size_t pixel = 0; pixel < copy.pixels; ++pixel) {
      ForEachVector(copy.channels, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        Write<Float32>(value(pixel, i, lanes), copy.to + pixel * copy.to_stride + i, lanes);
      });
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

template <class Body>
GLUFUSE_INLINE void WithCurve(const Bend& bend, Body body) {
  const Floats low = Splat(bend.low), high = Splat(bend.high);
  switch (bend.curve) {
    case Curve::kSwish:
      return body(SwishGate({Gate::kSwish, bend.alpha}));
    case Curve::kSigmoid:
      return body(
          [](Floats x) { return x != x ? x : DivideByOnePlusExp2(Splat(1), x * float(-kLog2e)); });
    case Curve::kHardSwish:
      return body([](Floats x) {
        return x * AtMost(AtLeast(Fma(x, Splat(1.0f / 6), Splat(0.5f)), Floats{}), Splat(1));
      });
    default:
      return body([=](Floats x) { return AtMost(AtLeast(x, low), high); });
  }
}

struct Pixel {
  const float *sums, *bias, *residual;
  float* out;
};

// A curve is one long chain of steps, so several vectors take each step together.
template <size_t Vectors, class Function>
GLUFUSE_INLINE void FinishVectors(Function curve, Pixel pixel, size_t first, size_t lanes) {
  Floats x[Vectors];
  GLUFUSE_UNROLL
  for (size_t v = 0, i = first; v < Vectors; ++v, i += kLanes) {
    x[v] = curve(Read<Float32>(pixel.sums + i, lanes) + Load<Floats>(pixel.bias + i));
  }
  if (pixel.residual) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v)
      x[v] += Read<Float32>(pixel.residual + first + v * kLanes, lanes);
  }
  GLUFUSE_UNROLL
  for (size_t v = 0; v < Vectors; ++v) Write<Float32>(x[v], pixel.out + first + v * kLanes, lanes);
}

// From channel `first` on, in ever narrower strips.
template <size_t Vectors = 4, class Function>
GLUFUSE_INLINE void FinishChannels(Function curve, Pixel pixel, size_t first, size_t channels) {
  for (; first + Vectors * kLanes <= channels; first += Vectors * kLanes) {
    FinishVectors<Vectors>(curve, pixel, first, kLanes);
  }
  if constexpr (Vectors > 1) {
    if (first < channels) FinishChannels<Vectors / 2>(curve, pixel, first, channels);
  } else if (first < channels) {
    FinishVectors<1>(curve, pixel, first, channels % kLanes);
  }
}

void FinishPixels(const Bend& bend, const Finishing& finishing) {
  WithCurve(bend, [f = finishing](const auto curve) GLUFUSE_INLINE_LAMBDA {
    for (size_t line = 0; line < f.lines; ++line) {
      for (size_t pixel = 0; pixel < f.pixels; ++pixel) {
        const auto at = [=](auto grid) GLUFUSE_INLINE_LAMBDA {
          return grid.data + line * grid.line_stride + pixel * grid.pixel_stride;
        };
        const float* residual = f.residual.data ? at(f.residual) : nullptr;
        FinishChannels(curve, {at(f.sums), f.bias, residual, at(f.out)}, 0, f.channels);
      }
    }
  });
}

}  // namespace
}  // namespace glufuse
