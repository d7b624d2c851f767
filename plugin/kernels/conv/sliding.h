// Depthwise convolutions with the common window sizes. A pixel is loaded once for all the adjacent
// windows that hold it.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// A group of adjacent windows. Column c of their taps is pixel `left` + c, which is inside the
// image if bit c of `inside` is set.
struct Slider {
  size_t pixel, pixels;
  ptrdiff_t left;
  uint32_t inside;
};

// With IsWhole, the group has all its windows and no padding.
template <size_t Side, size_t Stride, bool IsWhole>
GLUFUSE_INLINE void SlideVector(const WindowLine& line, Slider slider, size_t channel,
                                size_t lanes) {
  constexpr size_t kColumns = (kSlidingPixels - 1) * Stride + Side;
  const size_t step = line.image.pixel_stride * sizeof(float);
  // This is an address and not a pointer, because it may lie in the padding.
  uintptr_t start = reinterpret_cast<uintptr_t>(line.image.data + channel) + slider.left * step;
  const float* taps = line.weights.data + channel;
  Floats sums[kSlidingPixels];
  const Floats bias = line.bias ? Load<Floats>(line.bias + channel) : Floats{};
  GLUFUSE_UNROLL
  for (Floats& sum : sums) sum = bias;
  for (size_t row = 0; row < line.rows; ++row) {
    Floats weights[Side];
    GLUFUSE_UNROLL
    for (size_t tap = 0; tap < Side; ++tap) {
      weights[tap] =
          Load<Floats>(taps + row * line.weights.line_stride + tap * line.weights.pixel_stride);
    }
    uintptr_t address = start;
    if constexpr (!IsWhole) Pin(slider.inside);
    GLUFUSE_UNROLL
    for (size_t column = 0; column < kColumns; ++column, address += step) {
      Pin(address);
      if (!IsWhole && __builtin_expect(!(slider.inside >> column & 1), 0)) continue;
      const Floats x = Read<Float32>(reinterpret_cast<const float*>(address), lanes);
      GLUFUSE_UNROLL
      for (size_t tap = column % Stride; tap < Side; tap += Stride) {
        const size_t window = (column - tap) / Stride;
        if (tap <= column && window < kSlidingPixels) Accumulate(sums[window], x, weights[tap]);
      }
    }
    start += line.image.line_stride * sizeof(float);
  }
  float* out = line.out + slider.pixel * line.channels + channel;
  GLUFUSE_UNROLL
  for (size_t i = 0; i < kSlidingPixels; ++i) {
    if (IsWhole || i < slider.pixels) Write<Float32>(sums[i], out + i * line.channels, lanes);
  }
}

// Prefetches MaxVectors vectors and advances by `vectors`, which is no more. The count is a
// constant so that there is no loop.
template <size_t MaxVectors>
GLUFUSE_INLINE void PrefetchAhead(uintptr_t& address, size_t vectors) {
  GLUFUSE_UNROLL
  for (size_t byte = 0; byte < MaxVectors * sizeof(Floats); byte += kCacheLine)
    Prefetch<1>(address + byte);
  address += vectors * sizeof(Floats);
}

template <size_t Side, size_t Stride>
void SlideWindows(const WindowLine& given) {
  const WindowLine line = given;
  // The loads jump from pixel to pixel, which the hardware prefetcher does not follow.
  uintptr_t next_read = line.next_read;
  uintptr_t next_write = line.next_write;
  // The groups have equal sizes, because a group of few windows leaves the FMA units idle.
  size_t shares = (line.pixels + kSlidingPixels - 1) / kSlidingPixels;
  for (size_t pixel = 0; shares > 0; --shares) {
    const size_t pixels = (line.pixels - pixel + shares - 1) / shares;
    Slider slider{pixel, pixels, line.left + ptrdiff_t(pixel * Stride), 0};
    const ptrdiff_t columns = ptrdiff_t((pixels - 1) * Stride + Side);
    const auto bits_before = [&](ptrdiff_t position) GLUFUSE_INLINE_LAMBDA {
      const ptrdiff_t count = position - slider.left;
      return (uint32_t{1} << (count < 0 ? 0 : count > columns ? columns : count)) - 1;
    };
    slider.inside = bits_before(ptrdiff_t(line.width)) & ~bits_before(0);
    const bool is_whole = pixels == kSlidingPixels && slider.inside + 1 == uint32_t{1} << columns;
    ForEachVector(line.channels, [&](size_t channel, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      if (line.next_read) {
        if constexpr (Stride > 1) {
          uintptr_t above = next_read - line.image.line_stride * sizeof(float);
          PrefetchAhead<kSlidingPixels * Stride>(above, 0);
        }
        PrefetchAhead<kSlidingPixels * Stride>(next_read, pixels * Stride);
        PrefetchAhead<kSlidingPixels>(next_write, pixels);
      }
      if (is_whole && lanes == kLanes) {
        SlideVector<Side, Stride, true>(line, slider, channel, kLanes);
      } else {
        SlideVector<Side, Stride, false>(line, slider, channel, lanes);
      }
    });
    pixel += pixels;
  }
}

Slide SlideFor(size_t side, size_t stride) {
  if (stride > 2) return nullptr;
  if (side == 3) return stride == 1 ? SlideWindows<3, 1> : SlideWindows<3, 2>;
  if (side == 5) return stride == 1 ? SlideWindows<5, 1> : SlideWindows<5, 2>;
  return side == 7 && stride == 1 ? SlideWindows<7, 1> : nullptr;
}

}  // namespace
}  // namespace glufuse
