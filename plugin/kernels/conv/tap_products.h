// The products of a convolution's taps, whose rows are the input's own pixels.
#pragma once

#include "kernels/conv/pixel_tile.h"

namespace glufuse {
namespace {

// One chunk of one tap's channels, which its tiles take from the first pixel on.
struct TapChunk {
  const float* weights;
  float* totals;
  size_t columns;
  size_t first_channel, channels;
  size_t distance;
  uint64_t pixels;  // those that are left
  uintptr_t next_read;
  size_t prefetch_stride;
};

template <size_t Rows, size_t Vectors>
__attribute__((noinline)) void MultiplyTapTile(const TapProducts& products, TapChunk& chunk) {
  const size_t channels = chunk.channels, prefetch_stride = chunk.prefetch_stride;
  const size_t panel_stride = products.panel_stride;
  const uint64_t pixels = chunk.pixels;
  const float* rows[Rows];
  uint64_t left = pixels;
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row, left &= left - 1) {
    const size_t pixel = products.origins[__builtin_ctzll(left)] + chunk.distance;
    rows[row] = products.image + pixel * products.pixel_stride + chunk.first_channel;
  }
  chunk.pixels = left;
  uintptr_t next_read = chunk.next_read;
  const size_t columns = Vectors * kLanes < kPanelColumns ? chunk.columns : 1;
  for (size_t first = 0; first < columns; first += Vectors * kLanes) {
    PixelTile<Rows, Vectors, true> tile;
    const float* weights = chunk.weights + first;
    tile.Add(rows, channels, weights, panel_stride, [&](size_t) GLUFUSE_INLINE_LAMBDA {
      if constexpr (Rows > 2 && Vectors > 1) {
        Prefetch<2>(next_read);
        Prefetch<2>(next_read + kCacheLine);
        if (Vectors > kPanelVectors) Prefetch<2>(next_read + panel_stride * sizeof(float));
        next_read += prefetch_stride;
      }
    });
    const auto& sums = tile.Total();
    left = pixels;
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row, left &= left - 1) {
      float* totals = chunk.totals + size_t(__builtin_ctzll(left)) * kMaxPassFilters + first;
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v)
        Store(sums[row][v] + Load<Floats>(totals + v * kLanes), totals + v * kLanes);
    }
  }
  chunk.next_read = next_read;
}

GLUFUSE_INLINE void MultiplyTapChunk(const TapProducts& products, TapChunk chunk, size_t rows) {
  ForEachPixelTile(rows, [&](auto height) GLUFUSE_INLINE_LAMBDA {
    constexpr size_t kRows = decltype(height)::value;
    constexpr size_t kWide =
        kRows * kPanelVectors <= kTileRows * kTileVectors ? kPanelVectors : kTileVectors;
    constexpr size_t kNarrow = kWide < kPanelVectors ? kWide : kPanelVectors / 2;
    if constexpr (kLanes == kHalfPanel) {
      if (chunk.columns > kPanelColumns) return MultiplyTapTile<kRows, 3>(products, chunk);
    }
    chunk.columns > kHalfPanel ? MultiplyTapTile<kRows, kWide>(products, chunk)
                               : MultiplyTapTile<kRows, kNarrow>(products, chunk);
  });
}

GLUFUSE_INLINE void MultiplyTapColumns(const TapProducts& products, size_t panel, size_t columns) {
  float* const totals = products.totals + panel * kPanelColumns;
  for (size_t i = 0; i < products.tap_count; ++i) {
    const LiveTap& tap = products.taps[i];
    const float* weights =
        products.weights + panel * products.panel_stride + tap.index * products.tap_stride;
    const size_t rows = size_t(__builtin_popcountll(tap.pixels));
    // The tiles share the prefetching of the next chunk.
    const size_t stride =
        kPanelColumns * sizeof(float) >> (rows > kPixelTileRows) >> (rows > 3 * kPixelTileRows);
    for (size_t k = 0; k < products.channels; k += kChunkK) {
      const size_t count = Min(kChunkK, products.channels - k);
      const float* next = weights + count * kPanelColumns;
      const TapChunk chunk = {
          .weights = weights,
          .totals = totals,
          .columns = columns,
          .first_channel = k,
          .channels = count,
          .distance = tap.distance,
          .pixels = tap.pixels,
          .next_read = reinterpret_cast<uintptr_t>(next),
          .prefetch_stride = stride,
      };
      MultiplyTapChunk(products, chunk, rows);
      weights = next;
    }
  }
}

void MultiplyTaps(const TapProducts& products) {
  // With 16 SIMD lanes, one tile takes all the filters.
  constexpr size_t kStep = kLanes == kHalfPanel ? kMaxPassFilters : kPanelColumns;
  for (size_t column = 0; column < products.columns; column += kStep)
    MultiplyTapColumns(products, column / kPanelColumns, Min(kStep, products.columns - column));
}

}  // namespace
}  // namespace glufuse
