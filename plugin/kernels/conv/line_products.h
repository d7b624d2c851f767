// The products of adjacent windows in one line of the output.
#pragma once

#include "kernels/conv/pixel_tile.h"
#include "kernels/gemm/destination.h"

namespace glufuse {
namespace {

// A longer sum would lose more to rounding than the matrix product does.
constexpr size_t kLineChunk = 2 * kChunkK;

// Points at a channel of one tap of each of a tile's windows. `place` is the first tap's position
// in its line.
template <size_t Rows>
GLUFUSE_INLINE void PointAtTaps(const LineProducts& line, const Grid<const float>& image, size_t y,
                                size_t place, size_t channel, bool is_inside,
                                const float* (&rows)[Rows]) {
  const size_t step = line.stride * image.pixel_stride;
  size_t offset = y * image.line_stride + place * image.pixel_stride + channel;
  if (is_inside) {
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) rows[row] = image.data + (offset + row * step);
    return;
  }
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row, place += line.stride, offset += step)
    rows[row] = place < line.width ? image.data + offset : line.zeros;
}

// Adds the sums of the earlier chunks, which lie in `totals`.
template <size_t Rows, size_t Vectors>
GLUFUSE_INLINE void AddTotals(Floats (&sums)[Rows][Vectors], const float* totals) {
  ForEachSum<Rows, 1>(sums, [=](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
    sum += Load<Floats>(totals + row * kMaxLineFilters + column);
  });
}

template <size_t Rows, size_t Vectors>
GLUFUSE_INLINE void StoreTotals(Floats (&sums)[Rows][Vectors], float* totals) {
  ForEachSum<Rows, 1>(sums, [=](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
    Store(sum, totals + row * kMaxLineFilters + column);
  });
}

// The microkernel, for the windows from `pixel` on and the filters from `filter` on.
template <size_t Rows, size_t Vectors, bool IsShort>
__attribute__((noinline)) void MultiplyLineTile(const LineProducts& line, size_t pixel,
                                                size_t filter) {
  const size_t left = line.left + pixel * line.stride;
  const size_t right = left + (Rows - 1) * line.stride + (line.columns - 1) * line.dilation;
  const bool is_inside = left < line.width && right < line.width;
  const size_t joined = is_inside && line.has_adjacent_taps ? line.columns : 1;
  const float* first =
      line.weights + filter / kPanelColumns * line.panel_stride + filter % kPanelColumns;
  float* const totals = line.sums + pixel * kMaxLineFilters + filter;
  PixelTile<Rows, Vectors, IsShort> tile;
  size_t room = kLineChunk;
  bool has_totals = false;
  for (size_t y = 0; y < line.rows; ++y) {
    const float* weights = first + y * line.row_stride;
    for (size_t x = 0; x < line.columns; x += joined) {
      for (size_t i = 0; i < line.source_count; ++i) {
        const size_t channels = joined * line.sources[i].channels;
        for (size_t done = 0, count; done < channels; done += count, room -= count) {
          if (room == 0) {
            auto& sums = tile.Total();
            if (has_totals) AddTotals(sums, totals);
            StoreTotals(sums, totals);
            tile.Clear();
            room = kLineChunk, has_totals = true;
          }
          count = Min(room, channels - done);
          const float* rows[Rows];
          PointAtTaps(line, line.sources[i].image, y, left + x * line.dilation, done, is_inside,
                      rows);
          // The next tile's pixels mostly follow this one's, and are as many.
          uintptr_t next = reinterpret_cast<uintptr_t>(rows[Rows - 1]) +
                           (channels + done * (kPixelTileRows - 1)) * sizeof(float);
          tile.Add(rows, count, weights, line.panel_stride, [&](size_t j) GLUFUSE_INLINE_LAMBDA {
            if (j > 0 || Rows + 1 < kPixelTileRows) return;
            Prefetch<1>(next);
            if (Rows > 4) Prefetch<1>(next + kCacheLine);
            next += kPixelTileRows * kUnrolledChannels * sizeof(float);
          });
        }
      }
    }
  }
  auto& sums = tile.Total();
  if (has_totals) AddTotals(sums, totals);
  if (!line.destination.out) return StoreTotals(sums, totals);
  StoreResults<Rows, 1>(sums, line.destination, pixel, filter);
}

template <size_t Rows, bool IsShort = false>
GLUFUSE_INLINE void MultiplyLineWindows(const LineProducts& line, size_t pixel) {
  if constexpr (Rows <= kMaxShortLine && !IsShort) {
    if (line.is_short) return MultiplyLineWindows<Rows, true>(line, pixel);
  }
  // With 16 SIMD lanes, one tile takes all the filters. No tile may pass the end of a half panel.
  if constexpr (kLanes == kHalfPanel) {
    if (line.filters > kPanelColumns) return MultiplyLineTile<Rows, 3, IsShort>(line, pixel, 0);
    if (line.filters <= kHalfPanel) return MultiplyLineTile<Rows, 1, IsShort>(line, pixel, 0);
  }
  static_assert(kLanes == kHalfPanel ? kTileVectors == 2
                                     : kHalfPanel % (kTileVectors * kLanes) == 0);
  for (size_t filter = 0; filter < line.filters; filter += kTileVectors * kLanes)
    MultiplyLineTile<Rows, kTileVectors, IsShort>(line, pixel, filter);
}

void MultiplyLine(const LineProducts& line) {
  size_t pixel = 0;
  ForEachPixelTile(line.pixels, [&](auto height) GLUFUSE_INLINE_LAMBDA {
    MultiplyLineWindows<decltype(height)::value>(line, pixel);
    pixel += height;
  });
}

}  // namespace
}  // namespace glufuse
