// The two passes of a group normalization over channels-last pixels.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// Doubles has half as many lanes as Floats, and so fills one register.
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef double WideDoubles __attribute__((vector_size(8 * kLanes)));

// The sums are in float64, so a variance stays accurate however far the mean is from the origin.
void AddMoments(const PixelMoments& given) {
  const PixelMoments m = given;
  // This many pixels are read side by side, while the next ones are prefetched in order.
  constexpr size_t kBlockPixels = 16, kHalf = kLanes / 2;
  // GCC converts a whole vector in far fewer instructions than each half by itself.
  const auto widen = [](Floats x, size_t half) GLUFUSE_INLINE_LAMBDA {
    const WideDoubles wide = __builtin_convertvector(x, WideDoubles);
    return Load<Doubles>(reinterpret_cast<const char*>(&wide) + half * sizeof(Doubles));
  };
  for (size_t first = 0; first < m.pixels; first += kBlockPixels) {
    const size_t end = Min(m.pixels, first + kBlockPixels);
    uintptr_t next_read = reinterpret_cast<uintptr_t>(m.x + end * m.channels);
    ForEachVector(m.channels, [&](size_t channel, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const Floats origin = Read<Float32>(m.origin + channel, lanes);
      Doubles sums[2] = {}, squares[2] = {};
      for (size_t pixel = first; pixel < end; ++pixel) {
        const Floats x = Read<Float32>(m.x + pixel * m.channels + channel, lanes);
        Prefetch<2>(next_read);
        next_read += sizeof x;
        GLUFUSE_UNROLL
        for (size_t half = 0; half < 2; ++half) {
          const Doubles distance = widen(x, half) - widen(origin, half);
          sums[half] += distance;
          squares[half] += distance * distance;
        }
      }
      GLUFUSE_UNROLL
      for (size_t half = 0; half < 2; ++half) {
        const size_t i = channel + half * kHalf;
        Store(Load<Doubles>(m.sums + i) + sums[half], m.sums + i);
        Store(Load<Doubles>(m.squares + i) + squares[half], m.squares + i);
      }
    });
  }
}

void ScalePixels(const PixelScaling& given) {
  const PixelScaling s = given;
  for (size_t start = 0; start < s.pixels * s.channels; start += s.channels) {
    ForEachVector(s.channels, [&](size_t channel, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const Floats centered =
          Read<Float32>(s.x + start + channel, lanes) - Load<Floats>(s.means + channel);
      Write<Float32>(centered * Load<Floats>(s.factors + channel), s.out + start + channel, lanes);
    });
  }
}

}  // namespace
}  // namespace glufuse
