// Winograd's transforms of the input, the filters and the output, with one channel in each SIMD
// lane. In two dimensions each is applied along one side of the patch and then along the other.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr float kNear2 = kNear * kNear, kFar2 = kFar * kFar;
constexpr float kRowPoints[] = {0, kNear, -kNear, kFar, -kFar};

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

// The points are those of the polynomial whose coefficients are the three taps.
template <class Writer>
GLUFUSE_INLINE void TransformFilterLine(Floats g0, Floats g1, Floats g2, Writer write) {
  const auto pair = [&](size_t first, float point) GLUFUSE_INLINE_LAMBDA {
    const Floats even = Fma(g2, Splat(point * point), g0);
    write(first, Fma(g1, Splat(point), even));
    write(first + 1, Fma(g1, Splat(-point), even));
  };
  write(0, g0);
  pair(1, kNear);
  pair(3, kFar);
  write(5, g2);
}

// The divisors of Lagrange's interpolation are applied here, where they cost less than they would
// in the filter transform.
template <class Reader, class Writer>
GLUFUSE_INLINE void TransformOutputLine(Reader read, Writer write) {
  constexpr double kGap = double(kFar2) - kNear2;
  constexpr double kOfZero = 1 / (double(kNear2) * kFar2);
  constexpr double kOfNear = -0.5 / (kNear2 * kGap), kOfFar = 0.5 / (kFar2 * kGap);
  const Floats m1 = read(1), m2 = read(2), m3 = read(3), m4 = read(4);
  const Floats near_even = m1 + m2, near_odd = m1 - m2, far_even = m3 + m4, far_odd = m3 - m4;
  const auto sum = [](Floats near, double a, Floats far, double b) GLUFUSE_INLINE_LAMBDA {
    return Fma(near, Splat(float(a * kOfNear)), far * float(b * kOfFar));
  };
  write(0, Fma(read(0), Splat(float(kOfZero)), sum(near_even, 1, far_even, 1)));
  write(1, sum(near_odd, kNear, far_odd, kFar));
  write(2, sum(near_even, kNear2, far_even, kFar2));
  write(3, sum(near_odd, kNear2 * kNear, far_odd, kFar2 * kFar) + read(5));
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

// `Groups` is the number of groups of taps, or 0 if that is not a constant.
template <size_t Groups>
GLUFUSE_INLINE void TransformLineTiles(const LinePixels& line, const TilePoints& points,
                                       size_t group_stride, Magnitudes* largest) {
  const size_t groups = Groups ? Groups : line.groups, stride = points.point_stride;
  for (size_t tile = 0; tile < line.tiles; ++tile) {
    const size_t offset = line.distances[tile] * line.pixel_stride;
    float* const own = points.data + tile * points.tile_stride;
    Ints of_line = {}, of_middle[2] = {};
    ForEachVector(line.channels, [&](size_t channel, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const auto at = [&](size_t pixel) GLUFUSE_INLINE_LAMBDA {
        const float* first = line.pixels[pixel];
        return __builtin_expect(!first, 0) ? Floats{}
                                           : Read<Float32>(first + (offset + channel), lanes);
      };
      Ints of_channels = {};
      const auto read = [&](size_t pixel) GLUFUSE_INLINE_LAMBDA {
        const Floats value = at(pixel);
        of_channels = kMaxBits(of_channels, (Ints)Abs(value));
        return value;
      };
      const Floats usual = Load<Floats>(line.usual_weights + channel);
      GLUFUSE_UNROLL
      for (size_t i = 0; i < 2; ++i)
        of_middle[i] = kMaxBits(of_middle[i], (Ints)Abs(at(line.middle[i]) * usual));
      // Adjacent groups share three pixels.
      Floats values[kPatchSide] = {{}, {}, {}, read(0), read(1), read(2)};
      for (size_t group = 0; group < groups; ++group) {
        GLUFUSE_UNROLL
        for (size_t i = 0; i < kFilterSide; ++i) {
          values[i] = values[kFilterSide + i];
          values[kFilterSide + i] = read((group + 1) * kFilterSide + i);
        }
        float* first = own + group * group_stride + channel;
        TransformInputLine([&](size_t i) GLUFUSE_INLINE_LAMBDA { return values[i]; },
                           [&](size_t i, Floats value) GLUFUSE_INLINE_LAMBDA {
                             Write<Float32>(value, first + i * stride, lanes);
                           });
      }
      const Floats peak = Load<Floats>(line.peak_weights + channel);
      of_line = kMaxBits(of_line, (Ints)Abs((Floats)of_channels * peak));
    });
    Raise(largest[tile].patch, of_line);
    GLUFUSE_UNROLL
    for (size_t i = 0; i < 2; ++i) Raise(largest[tile].middle[i], of_middle[i]);
  }
}

void WinogradLineInput(const LinePixels& line, const TilePoints& points, size_t group_stride,
                       Magnitudes* largest) {
  line.groups == 1 ? TransformLineTiles<1>(line, points, group_stride, largest)
                   : TransformLineTiles<0>(line, points, group_stride, largest);
}

void WinogradLineOutput(const float* points, size_t stride, size_t channels, size_t tiles,
                        float* pixels) {
  for (size_t channel = 0; channel < channels; channel += kLanes) {
    for (size_t tile = 0; tile < tiles; ++tile) {
      const float* from = points + tile * kPanelColumns + channel;
      float* to = pixels + tile * kTileSide * kPanelColumns + channel;
      TransformOutputLine([&](size_t i)
                              GLUFUSE_INLINE_LAMBDA { return Load<Floats>(from + i * stride); },
                          [&](size_t i, Floats value)
                              GLUFUSE_INLINE_LAMBDA { Store(value, to + i * kPanelColumns); });
    }
  }
}

void WinogradFilters(const float* const* given, size_t row, size_t count, float* points,
                     size_t stride) {
  const auto each = [&](auto tap_of_row) GLUFUSE_INLINE_LAMBDA {
    for (size_t i = 0; i < count; i += kLanes) {
      TransformFilterLine(tap_of_row(0, i), tap_of_row(1, i), tap_of_row(2, i),
                          [&](size_t x, Floats value)
                              GLUFUSE_INLINE_LAMBDA { Store(value, points + x * stride + i); });
    }
  };
  if (row == 0 || row == kPatchSide - 1) {
    const float* const* line = given + (row ? 2 * kFilterSide : 0);
    const float* const taps[] = {line[0], line[1], line[2]};
    return each([&](size_t x, size_t i)
                    GLUFUSE_INLINE_LAMBDA { return Load<Floats>(taps[x] + i); });
  }
  const Floats point = Splat(kRowPoints[row]);
  // This copy lets the pointers stay in registers across the stores.
  const float* taps[kFilterSide * kFilterSide];
  __builtin_memcpy(taps, given, sizeof taps);
  each([&](size_t x, size_t i) GLUFUSE_INLINE_LAMBDA {
    const auto at = [&](size_t y) GLUFUSE_INLINE_LAMBDA {
      return Load<Floats>(taps[y * kFilterSide + x] + i);
    };
    return Fma(Fma(at(2), point, at(1)), point, at(0));
  });
}

}  // namespace
}  // namespace glufuse
