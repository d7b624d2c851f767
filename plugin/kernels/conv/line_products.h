// The products of adjacent windows in one line of the output.
#pragma once

#include "kernels/conv/pixel_tile.h"
#include "kernels/gemm/destination.h"

namespace glufuse {
namespace {

// Points at one tap of each of a tile's windows. `place` is the first one's position in its line.
template <size_t Rows>
GLUFUSE_INLINE void PointAtTaps(const LineProducts& line, const Grid<const float>& image, size_t y,
                                size_t place, bool is_inside, const float* (&rows)[Rows]) {
  const size_t step = line.stride * image.pixel_stride;
  size_t offset = y * image.line_stride + place * image.pixel_stride;
  if (is_inside) {
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) rows[row] = image.data + (offset + row * step);
    return;
  }
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row, place += line.stride, offset += step)
    rows[row] = place < line.width ? image.data + offset : line.zeros;
}

// The microkernel, for the windows from `pixel` on and the filters from `filter` on.
template <size_t Rows, size_t Vectors>
__attribute__((noinline)) void MultiplyLineTile(const LineProducts& line, size_t pixel,
                                                size_t filter) {
  const size_t left = line.left + pixel * line.stride;
  const size_t right = left + (Rows - 1) * line.stride + (line.columns - 1) * line.dilation;
  const bool is_inside = left < line.width && right < line.width;
  const size_t joined = is_inside && line.has_adjacent_taps ? line.columns : 1;
  const float* first =
      line.weights + filter / kPanelColumns * line.panel_stride + filter % kPanelColumns;
  PixelTile<Rows, Vectors> tile;
  for (size_t y = 0; y < line.rows; ++y) {
    const float* weights = first + y * line.row_stride;
    for (size_t x = 0; x < line.columns; x += joined) {
      for (size_t i = 0; i < line.source_count; ++i) {
        const float* rows[Rows];
        PointAtTaps(line, line.sources[i].image, y, left + x * line.dilation, is_inside, rows);
        const size_t channels = joined * line.sources[i].channels;
        // The next tile's pixels mostly follow this one's, and are as many.
        uintptr_t next = reinterpret_cast<uintptr_t>(rows[Rows - 1] + channels);
        tile.Add(rows, channels, weights, line.panel_stride, [&](size_t j) GLUFUSE_INLINE_LAMBDA {
          if (j > 0 || Rows + 1 < kPixelTileRows) return;
          Prefetch<1>(next);
          if (Rows > 4) Prefetch<1>(next + kCacheLine);
          next += kPixelTileRows * kUnrolledChannels * sizeof(float);
        });
      }
    }
  }
  auto& sums = tile.Total();
  if (line.destination.out) return StoreResults<Rows, 1>(sums, line.destination, pixel, filter);
  float* to = line.sums + pixel * kMaxLineFilters + filter;
  ForEachSum<Rows, 1>(sums, [=](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
    Store(sum, to + row * kMaxLineFilters + column);
  });
}

template <size_t Rows>
GLUFUSE_INLINE void MultiplyLineWindows(const LineProducts& line, size_t pixel) {
  // With 16 SIMD lanes, one tile takes all the filters.
  if constexpr (kLanes == kHalfPanel) {
    if (line.filters > kPanelColumns) return MultiplyLineTile<Rows, 3>(line, pixel, 0);
    if (line.filters <= kHalfPanel) return MultiplyLineTile<Rows, 1>(line, pixel, 0);
  }
  for (size_t filter = 0; filter < line.filters; filter += kTileVectors * kLanes)
    MultiplyLineTile<Rows, kTileVectors>(line, pixel, filter);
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
