// Windows that never mix channels: depthwise convolutions and pools.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

enum class Reduction { kWeighted, kMaximum, kAverage };

// Two FMA units with a latency of four cycles need eight independent sums to stay busy.
constexpr size_t kWindowSums = 8;

template <Reduction How, size_t Pixels, size_t Vectors>
GLUFUSE_INLINE void ReduceWindows(const WindowRun& run, size_t pixel, size_t channel,
                                  size_t lanes = kLanes) {
  constexpr size_t kCount = Pixels * Vectors;
  Floats results[kCount], totals[kCount] = {};
  GLUFUSE_UNROLL
  for (Floats& result : results) result = Splat(How == Reduction::kMaximum ? -__builtin_inff() : 0);
  for (size_t row = 0; row < run.rows; ++row) {
    const size_t first = pixel * run.step + row * run.taps.line_stride + channel;
    for (size_t column = 0; column < run.columns; ++column) {
      const float* tap = run.taps.data + first + column * run.taps.pixel_stride;
      const size_t weight = row * run.weights.line_stride + column * run.weights.pixel_stride;
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kCount; ++i) {
        const size_t left = i / Pixels * kLanes;
        const Floats x = Read<Float32>(tap + i % Pixels * run.step + left, lanes);
        if constexpr (How == Reduction::kWeighted) {
          results[i] = Fma(x, Load<Floats>(run.weights.data + weight + channel + left), results[i]);
        } else {
          results[i] = How == Reduction::kMaximum ? Max(x, results[i]) : results[i] + x;
        }
      }
    }
    // Summing each row on its own loses less to rounding when the window is a whole image.
    GLUFUSE_UNROLL
    for (size_t i = 0; i < (How == Reduction::kAverage ? kCount : 0); ++i) {
      totals[i] += results[i];
      results[i] = Floats{};
    }
  }
  GLUFUSE_UNROLL
  for (size_t i = 0; i < kCount; ++i) {
    float* out = run.out + (pixel + i % Pixels) * run.out_stride + channel + i / Pixels * kLanes;
    Write<Float32>(How == Reduction::kAverage ? totals[i] / run.divisor : results[i], out, lanes);
  }
}

// Covers the channels from `channel` on with ever narrower strips.
template <Reduction How, size_t Pixels, size_t Vectors>
GLUFUSE_INLINE void ReduceChannels(const WindowRun& run, size_t pixel, size_t channel) {
  for (; channel + Vectors * kLanes <= run.channels; channel += Vectors * kLanes) {
    ReduceWindows<How, Pixels, Vectors>(run, pixel, channel);
  }
  if constexpr (Vectors > 1) {
    ReduceChannels<How, Pixels, Vectors / 2>(run, pixel, channel);
  } else if (channel < run.channels) {
    ReduceWindows<How, Pixels, 1>(run, pixel, channel, run.channels % kLanes);
  }
}

template <Reduction How>
void ReduceRun(const WindowRun& given) {
  // Adjacent windows share the loads of their weights.
  constexpr size_t kPixels = 4;
  const WindowRun run = given;
  size_t pixel = 0;
  for (; pixel + kPixels <= run.pixels; pixel += kPixels) {
    ReduceChannels<How, kPixels, kWindowSums / kPixels>(run, pixel, 0);
  }
  for (; pixel < run.pixels; ++pixel) ReduceChannels<How, 1, kWindowSums>(run, pixel, 0);
}

}  // namespace
}  // namespace glufuse
