// Winograd's input and output transforms. Each is applied along one side of the patch and then
// along the other, with one channel in each SIMD lane.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr float kNear2 = kNear * kNear, kFar2 = kFar * kFar;

// write(i, value) takes the points in the order 0, +near, -near, +far, -far, infinity.
template <class Reader, class Writer>
GLUFUSE_INLINE void TransformInputLine(Reader read, Writer write) {
  const Floats d0 = read(0), d1 = read(1), d2 = read(2), d3 = read(3), d4 = read(4), d5 = read(5);
  const auto end = [](Floats a, Floats b, Floats c) GLUFUSE_INLINE_LAMBDA {
    return Fma(a, Splat(kNear2 * kFar2), Fma(b, Splat(-kNear2 - kFar2), c));
  };
  const auto pair = [&](size_t first, float point, float other_square) GLUFUSE_INLINE_LAMBDA {
    const Floats even = Fma(d2, Splat(-other_square), d4), odd = Fma(d1, Splat(-other_square), d3);
    write(first, Fma(odd, Splat(point), even));
    write(first + 1, Fma(odd, Splat(-point), even));
  };
  write(0, end(d0, d2, d4));
  pair(1, kNear, kFar2);
  pair(3, kFar, kNear2);
  write(5, end(d1, d3, d5));
}

template <class Reader, class Writer>
GLUFUSE_INLINE void TransformOutputLine(Reader read, Writer write) {
  const Floats m1 = read(1), m2 = read(2), m3 = read(3), m4 = read(4);
  const Floats near_even = m1 + m2, near_odd = m1 - m2, far_even = m3 + m4, far_odd = m3 - m4;
  write(0, read(0) + near_even + far_even);
  write(1, Fma(near_odd, Splat(kNear), far_odd * kFar));
  write(2, Fma(near_even, Splat(kNear2), far_even * kFar2));
  write(3, Fma(near_odd, Splat(kNear2 * kNear), Fma(far_odd, Splat(kFar2 * kFar), read(5))));
}

GLUFUSE_INLINE void Raise(float& largest, Ints magnitudes) {
  largest = ((Floats)Reduce(kMaxBits(magnitudes, (Ints)Splat(largest)), kMaxBits))[0];
}

void WinogradInput(const PatchPixels& patch, float* points, size_t stride, Magnitudes& largest) {
  const float* const* pixels = patch.pixels;
  Ints of_patch = {}, of_middle[kMiddlePixels] = {};
  ForEachVector(patch.channels, [&](size_t channel, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    Floats half[kPatchSide][kPatchSide];
    Ints of_channels = {};
    GLUFUSE_UNROLL
    for (size_t x = 0; x < kPatchSide; ++x) {
      TransformInputLine(
          [&](size_t y) GLUFUSE_INLINE_LAMBDA {
            const Floats value = Read<Float32>(pixels[y * kPatchSide + x] + channel, lanes);
            of_channels = InRegister(kMaxBits(of_channels, (Ints)Abs(value)));
            return value;
          },
          [&](size_t y, Floats value) GLUFUSE_INLINE_LAMBDA { half[y][x] = value; });
    }
    const Floats peak = Load<Floats>(patch.peak_weights + channel);
    const Floats usual = Load<Floats>(patch.usual_weights + channel);
    of_patch = kMaxBits(of_patch, (Ints)Abs((Floats)of_channels * peak));
    GLUFUSE_UNROLL
    for (size_t i = 0; i < kMiddlePixels; ++i) {
      const Floats value = Read<Float32>(pixels[patch.middle[i]] + channel, lanes);
      of_middle[i] = kMaxBits(of_middle[i], (Ints)Abs(value * usual));
    }
    float* point = points + channel;
    GLUFUSE_UNROLL
    for (size_t y = 0; y < kPatchSide; ++y) {
      TransformInputLine([&](size_t x) GLUFUSE_INLINE_LAMBDA { return half[y][x]; },
                         [&](size_t, Floats value) GLUFUSE_INLINE_LAMBDA {
                           Write<Float32>(value, point, lanes);
                           point += stride;
                           Pin(point);
                         });
    }
  });
  Raise(largest.patch, of_patch);
  GLUFUSE_UNROLL
  for (size_t i = 0; i < kMiddlePixels; ++i) Raise(largest.middle[i], of_middle[i]);
}

void WinogradOutput(const float* points, size_t stride, size_t channels, float* pixels) {
  for (size_t channel = 0; channel < channels; channel += kLanes) {
    Floats half[kPatchSide][kTileSide];
    const float* line = points + channel;
    GLUFUSE_UNROLL
    for (size_t y = 0; y < kPatchSide; ++y) {
      if (y) line += kPatchSide * stride, Pin(line);
      TransformOutputLine(
          [&](size_t x) GLUFUSE_INLINE_LAMBDA { return Load<Floats>(line + x * stride); },
          [&](size_t x, Floats value) GLUFUSE_INLINE_LAMBDA { half[y][x] = value; });
    }
    GLUFUSE_UNROLL
    for (size_t x = 0; x < kTileSide; ++x) {
      TransformOutputLine([&](size_t y) GLUFUSE_INLINE_LAMBDA { return half[y][x]; },
                          [&](size_t y, Floats value) GLUFUSE_INLINE_LAMBDA {
                            Store(value, pixels + (y * kTileSide + x) * kPanelColumns + channel);
                          });
    }
  }
}

}  // namespace
}  // namespace glufuse
