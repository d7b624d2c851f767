// Winograd's products for a small image. Storing the transformed filters would take longer than
// multiplying a few tiles by them, so they are transformed in registers.
#pragma once

#include "kernels/conv/winograd.h"

namespace glufuse {
namespace {

// A pass holds the sums of this many tiles, at one row of points and one vector of columns.
constexpr size_t kPassTiles = kTileRows * kTileVectors / kPatchSide;

template <size_t Tiles, bool IsOuterRow>
__attribute__((noinline)) void MultiplyPass(const FewTiles& few, size_t row, size_t column,
                                            const float* next_read) {
  const size_t tap_stride = few.tap_stride, point_stride = few.point_stride;
  const Floats point = Splat(kRowPoints[IsOuterRow ? 0 : row]);
  const float* lines[kFilterSide];
  GLUFUSE_UNROLL
  for (size_t y = 0; y < kFilterSide; ++y) {
    lines[y] = few.taps + (IsOuterRow && row ? 2 : y) * kFilterSide * tap_stride + column;
  }
  const float* values[Tiles];
  GLUFUSE_UNROLL
  for (size_t tile = 0; tile < Tiles; ++tile) {
    values[tile] = few.points + tile * few.tile_stride + row * kPatchSide * point_stride;
  }
  Floats sums[kPatchSide][Tiles] = {};
  uintptr_t ahead = reinterpret_cast<uintptr_t>(next_read);
  for (size_t k = few.k_count; k > 0; --k) {
    const auto tap_of_row = [&](size_t x) GLUFUSE_INLINE_LAMBDA {
      const auto at = [&](size_t y)
                          GLUFUSE_INLINE_LAMBDA { return Load<Floats>(lines[y] + x * tap_stride); };
      return IsOuterRow ? at(0) : Fma(Fma(at(2), point, at(1)), point, at(0));
    };
    TransformFilterLine(tap_of_row(0), tap_of_row(1), tap_of_row(2),
                        [&](size_t x, Floats weights) GLUFUSE_INLINE_LAMBDA {
                          GLUFUSE_UNROLL
                          for (size_t tile = 0; tile < Tiles; ++tile) {
                            Accumulate(sums[x][tile], Splat(values[tile][x * point_stride]),
                                       weights);
                          }
                        });
    Prefetch<2>(ahead);
    Prefetch<2>(ahead + kCacheLine);
    ahead += kPanelColumns * sizeof(float);
    // Pinning keeps the compiler from giving each of the many addresses a register.
    GLUFUSE_UNROLL
    for (size_t y = 0; y < (IsOuterRow ? 1 : kFilterSide); ++y) Pin(lines[y] += kPanelColumns);
    GLUFUSE_UNROLL
    for (const float*& value : values) Pin(++value);
  }
  GLUFUSE_UNROLL
  for (size_t i = 0; i < kPatchSide * Tiles; ++i) {
    const size_t x = i / Tiles, tile = i % Tiles;
    float* total =
        few.sums + (row * kPatchSide + x) * few.sum_stride + tile * kPanelColumns + column;
    Store(few.accumulate ? sums[x][tile] + Load<Floats>(total) : sums[x][tile], total);
  }
}

void MultiplyFewTiles(const FewTiles& given) {
  const FewTiles few = given;
  const size_t passes = kPatchSide * ((few.columns + kLanes - 1) / kLanes);
  WithConstant<kPassTiles, true>(few.tiles, [&](auto count) GLUFUSE_INLINE_LAMBDA {
    constexpr size_t kTiles = decltype(count)::value, kTaps = kFilterSide * kFilterSide;
    for (size_t row = 0, pass = 0; row < kPatchSide; ++row) {
      for (size_t column = 0; column < few.columns; column += kLanes, ++pass) {
        // The passes take turns to prefetch the next chunk's taps.
        const float* next_read = few.next_taps + pass * kTaps / passes * few.tap_stride;
        row == 0 || row == kPatchSide - 1
            ? MultiplyPass<kTiles, true>(few, row, column, next_read)
            : MultiplyPass<kTiles, false>(few, row, column, next_read);
      }
    }
  });
}

}  // namespace
}  // namespace glufuse
