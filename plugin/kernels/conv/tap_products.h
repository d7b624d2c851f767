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
constexpr size_t kUnrolledChannels = 4;

// One chunk of one tap's channels, which its tiles take from the first pixel on.
struct TapChunk {
  const float* weights;
  size_t first_channel, channels;
  size_t distance;
  uint64_t pixels;  // those that are left
  uintptr_t next_read;
  size_t prefetch_stride;
};

template <size_t Rows, size_t Vectors>
__attribute__((noinline)) void MultiplyTapTile(const TapProducts& products, TapChunk& chunk) {
  constexpr size_t kChains = Rows * Vectors >= kBusySums ? 1 : Rows * Vectors > 2 ? 2 : 4;
  const size_t channels = chunk.channels, prefetch_stride = chunk.prefetch_stride;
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
  const size_t columns = Vectors * kLanes < kPanelColumns ? products.columns : 1;
  for (size_t first = 0; first < columns; first += Vectors * kLanes) {
    Floats sums[kChains][Rows][Vectors] = {};
    const float* weights = chunk.weights + first;
    const auto add = [&](size_t k, size_t chain) GLUFUSE_INLINE_LAMBDA {
      AddOuterProduct<Rows, Vectors>(
          [&](size_t row, size_t v)
              GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[chain][row][v]; },
          [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows[row][k]; },
          [&](size_t v) GLUFUSE_INLINE_LAMBDA { return Load<Floats>(weights + v * kLanes); });
      weights += kPanelColumns;
    };
    size_t k = 0;
    for (; k + kUnrolledChannels <= channels; k += kUnrolledChannels) {
      GLUFUSE_UNROLL
      for (size_t j = 0; j < kUnrolledChannels; ++j) {
        if constexpr (Rows > 2 && Vectors > 1) {
          Prefetch<2>(next_read);
          Prefetch<2>(next_read + kCacheLine);
          next_read += prefetch_stride;
        }
        add(k + j, j % kChains);
      }
    }
#pragma GCC unroll 1
    for (; k < channels; ++k) add(k, 0);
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
      products.columns > kPanelColumns / 2 ? MultiplyTapTile<kRows, kWide>(products, chunk)
                                           : MultiplyTapTile<kRows, kNarrow>(products, chunk);
    });
  }
}

void MultiplyTaps(const TapProducts& products) {
  for (size_t i = 0; i < products.tap_count; ++i) {
    const LiveTap& tap = products.taps[i];
    const size_t rows = size_t(__builtin_popcountll(tap.pixels));
    // The tiles share the prefetching of the next chunk.
    const size_t stride =
        kPanelColumns * sizeof(float) >> (rows > kTapTileRows) >> (rows > 3 * kTapTileRows);
    for (size_t k = 0; k < products.channels; k += kChunkK) {
      const size_t count = Min(kChunkK, products.channels - k);
      const float* weights = products.weights + tap.index * products.tap_stride + k * kPanelColumns;
      const uintptr_t next_read =
          reinterpret_cast<uintptr_t>(weights) + count * kPanelColumns * sizeof(float);
      MultiplyTapChunk(products, {weights, k, count, tap.distance, tap.pixels, next_read, stride},
                       rows);
    }
  }
}

}  // namespace
}  // namespace glufuse
