// The products of a convolution's taps, whose rows are the input's own pixels.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/gemm/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// Each row has a pointer of its own, and x86 has no registers for more than these.
constexpr size_t kTapTileRows = kTileRows < 8 ? kTileRows : 8;
// This many independent sums keep the FMA units busy.
constexpr size_t kBusySums = 8;
constexpr ptrdiff_t kUnrolledChannels = 4;

// Some channels of taps that the same pixels have. Its tiles take those from the first on.
struct TapChunk {
  const LiveTap* taps;
  size_t tap_count;
  size_t first_channel, channels;
  uint64_t pixels;  // those that are left
  uintptr_t next_read;
  size_t prefetch_stride;
};

// With IsShared the chunk has several taps. Those come with many pixels, which are then worth
// prefetching. A single tap mostly has few, and waits for its weights instead.
template <size_t Rows, size_t Vectors, bool IsShared>
__attribute__((noinline)) void MultiplyTapTile(const TapProducts& products, TapChunk& chunk) {
  constexpr size_t kChains = Rows * Vectors >= kBusySums ? 1 : Rows * Vectors > 2 ? 2 : 4;
  const size_t channels = chunk.channels, prefetch_stride = chunk.prefetch_stride;
  const uint64_t pixels = chunk.pixels;
  const float* rows[Rows];
  uint64_t left = pixels;
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row, left &= left - 1) {
    const size_t pixel = products.origins[__builtin_ctzll(left)] + chunk.taps->distance;
    rows[row] = products.image + pixel * products.pixel_stride + chunk.first_channel;
  }
  chunk.pixels = left;
  uintptr_t next_read = chunk.next_read;
  const size_t columns = Vectors * kLanes < kPanelColumns ? products.columns : 1;
  for (size_t first = 0; first < columns; first += Vectors * kLanes) {
    Floats sums[kChains][Rows][Vectors] = {};
    for (size_t i = 0; i < (IsShared ? chunk.tap_count : 1); ++i) {
      const LiveTap* tap = chunk.taps + i;
      const float* weights = products.weights + tap->index * products.tap_stride +
                             chunk.first_channel * kPanelColumns + first;
      const auto add = [&](ptrdiff_t k, size_t chain) GLUFUSE_INLINE_LAMBDA {
        AddOuterProduct<Rows, Vectors>(
            [&](size_t row, size_t v)
                GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[chain][row][v]; },
            [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows[row][k]; },
            [&](size_t v) GLUFUSE_INLINE_LAMBDA { return Load<Floats>(weights + v * kLanes); });
        weights += kPanelColumns;
      };
      ptrdiff_t k = ptrdiff_t((tap->distance - chunk.taps->distance) * products.pixel_stride);
      const ptrdiff_t end = k + ptrdiff_t(IsShared ? channels * tap->count : channels);
      // The next tile's pixels mostly follow this one's, and are as many.
      uintptr_t next_pixels = reinterpret_cast<uintptr_t>(rows[Rows - 1] + end);
      for (; k + kUnrolledChannels <= end; k += kUnrolledChannels) {
        if constexpr (IsShared && Rows + 1 >= kTapTileRows) {
          Prefetch<1>(next_pixels);
          if constexpr (Rows > 4) Prefetch<1>(next_pixels + kCacheLine);
          next_pixels += kTapTileRows * kUnrolledChannels * sizeof(float);
        }
        GLUFUSE_UNROLL
        for (ptrdiff_t j = 0; j < kUnrolledChannels; ++j) {
          if constexpr (!IsShared && Rows > 2 && Vectors > 1) {
            Prefetch<2>(next_read);
            Prefetch<2>(next_read + kCacheLine);
            next_read += prefetch_stride;
          }
          add(k + j, j % kChains);
        }
      }
#pragma GCC unroll 1
      for (; k < end; ++k) add(k, 0);
    }
    left = pixels;
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row, left &= left - 1) {
      float* totals = products.totals + size_t(__builtin_ctzll(left)) * kPanelColumns + first;
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) {
        Floats sum = sums[0][row][v];
        GLUFUSE_UNROLL
        for (size_t chain = 1; chain < kChains; ++chain) sum += sums[chain][row][v];
        Store(sum + Load<Floats>(totals + v * kLanes), totals + v * kLanes);
      }
    }
  }
  chunk.next_read = next_read;
}

// Multiplies a chunk in as few tiles as possible, of nearly equal heights.
template <bool IsShared>
GLUFUSE_INLINE void MultiplyTapChunk(const TapProducts& products, TapChunk chunk, size_t rows) {
  while (rows) {
    const size_t height = rows <= kTapTileRows      ? rows
                          : rows < 2 * kTapTileRows ? (rows + 1) / 2
                                                    : kTapTileRows;
    rows -= WithConstant<kTapTileRows, true>(height, [&](auto constant) GLUFUSE_INLINE_LAMBDA {
      constexpr size_t kRows = decltype(constant)::value;
      constexpr size_t kWide =
          kRows * kPanelVectors <= kTileRows * kTileVectors ? kPanelVectors : kTileVectors;
      constexpr size_t kNarrow = kWide < kPanelVectors ? kWide : kPanelVectors / 2;
      products.columns > kPanelColumns / 2
          ? MultiplyTapTile<kRows, kWide, IsShared>(products, chunk)
          : MultiplyTapTile<kRows, kNarrow, IsShared>(products, chunk);
    });
  }
}

void MultiplyOneTap(const TapProducts& products, const LiveTap& tap) {
  const size_t rows = size_t(__builtin_popcountll(tap.pixels));
  // The tiles share the prefetching of the next chunk.
  const size_t stride =
      kPanelColumns * sizeof(float) >> (rows > kTapTileRows) >> (rows > 3 * kTapTileRows);
  for (size_t k = 0; k < products.channels; k += kChunkK) {
    const size_t count = Min(kChunkK, products.channels - k);
    const float* weights = products.weights + tap.index * products.tap_stride;
    const uintptr_t next_read = reinterpret_cast<uintptr_t>(weights + (k + count) * kPanelColumns);
    MultiplyTapChunk<false>(products, {&tap, 1, k, count, tap.pixels, next_read, stride}, rows);
  }
}

void MultiplyTaps(const TapProducts& products) {
  for (size_t first = 0, end; first < products.tap_count; first = end) {
    const LiveTap& tap = products.taps[first];
    // Narrow taps share one sum, so that a tile does not start and end for each of them.
    size_t taps = tap.count;
    for (end = first + 1; end < products.tap_count; ++end) {
      const LiveTap& next = products.taps[end];
      const bool fits = (taps + next.count) * products.channels <= kMaxSharedTapChannels;
      if (next.pixels != tap.pixels || !fits) break;
      taps += next.count;
    }
    if (taps == 1) {
      MultiplyOneTap(products, tap);
      continue;
    }
    const TapChunk chunk = {&tap, end - first, 0, products.channels, tap.pixels, 0, 0};
    MultiplyTapChunk<true>(products, chunk, size_t(__builtin_popcountll(tap.pixels)));
  }
}

}  // namespace
}  // namespace glufuse
