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
    sum += Load<Floats>(totals + row * kMaxPassFilters + column);
  });
}

template <size_t Rows, size_t Vectors>
GLUFUSE_INLINE void StoreTotals(Floats (&sums)[Rows][Vectors], float* totals) {
  ForEachSum<Rows, 1>(sums, [=](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
    Store(sum, totals + row * kMaxPassFilters + column);
  });
}

// Adds the products of `count` channels. `next` is where the next tile's pixels are expected.
template <LineKind Kind, size_t Rows, class Tile>
GLUFUSE_INLINE void AddChannels(Tile& tile, const float* const (&rows)[Rows], size_t count,
                                const float*& weights, size_t panel_stride, uintptr_t next) {
  tile.Add(rows, count, weights, panel_stride, [&](size_t j) GLUFUSE_INLINE_LAMBDA {
    if (j > 0 || Kind != LineKind::kStreamed) return;
    Prefetch<1>(next);
    if (Rows > 4) Prefetch<1>(next + kCacheLine);
    next += kPixelTileRows * kUnrolledChannels * sizeof(float);
  });
}

// Whether none of the taps of some windows, from `pixel` on, lies beside the image.
GLUFUSE_INLINE bool AreInside(const LineProducts& line, size_t pixel, size_t count) {
  const size_t left = line.left + pixel * line.stride;
  const size_t right = left + (count - 1) * line.stride + (line.columns - 1) * line.dilation;
  return left < line.width && right < line.width;
}

GLUFUSE_INLINE const float* WeightsOf(const LineProducts& line, size_t filter) {
  return line.weights + filter / kPanelColumns * line.panel_stride + filter % kPanelColumns;
}

// The microkernel for the usual tile, which has little to set up. Its windows lie inside the image,
// have adjacent taps, and make one chunk.
template <size_t Rows, size_t Vectors, LineKind Kind>
__attribute__((noinline)) void MultiplyPlainTile(const LineProducts& line, size_t pixel,
                                                 size_t filter) {
  const LineSource& source = line.sources[0];
  const size_t count = line.columns * source.channels;
  PixelTile<Rows, Vectors, false> tile;
  for (size_t y = 0; y < line.rows; ++y) {
    const float* weights = WeightsOf(line, filter) + y * line.row_stride;
    const float* rows[Rows];
    PointAtTaps(line, source.image, y, line.left + pixel * line.stride, 0, true, rows);
    AddChannels<Kind>(tile, rows, count, weights, line.panel_stride,
                      reinterpret_cast<uintptr_t>(rows[Rows - 1] + count));
  }
  if (line.destination.out)
    return StoreResults<Rows, 1>(tile.Total(), line.destination, pixel, filter);
  StoreTotals(tile.Total(), line.sums + pixel * kMaxPassFilters + filter);
}

// The microkernel for any tile: the windows from `pixel` on, and the filters from `filter` on.
template <size_t Rows, size_t Vectors, LineKind Kind>
__attribute__((noinline)) void MultiplyAnyTile(const LineProducts& line, size_t pixel,
                                               size_t filter) {
  const size_t left = line.left + pixel * line.stride;
  float* const totals = line.sums + pixel * kMaxPassFilters + filter;
  PixelTile<Rows, Vectors, Kind == LineKind::kShort> tile;
  size_t room = kLineChunk;
  bool has_totals = false;
  for (size_t y = 0; y < line.rows; ++y) {
    const float* weights = WeightsOf(line, filter) + y * line.row_stride;
    for (size_t x = 0, joined; x < line.columns; x += joined) {
      const size_t first = left + x * line.dilation, last = first + (Rows - 1) * line.stride;
      const bool is_inside = first < line.width && last < line.width;
      // Adjacent taps make one product, up to where the last window leaves the image.
      joined = is_inside && line.has_adjacent_taps ? Min(line.columns - x, line.width - last) : 1;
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
          PointAtTaps(line, line.sources[i].image, y, first, done, is_inside, rows);
          const size_t ahead = (channels + done * (kPixelTileRows - 1)) * sizeof(float);
          AddChannels<Kind>(tile, rows, count, weights, line.panel_stride,
                            reinterpret_cast<uintptr_t>(rows[Rows - 1]) + ahead);
        }
      }
    }
  }
  auto& sums = tile.Total();
  if (has_totals) AddTotals(sums, totals);
  if (!line.destination.out) return StoreTotals(sums, totals);
  StoreResults<Rows, 1>(sums, line.destination, pixel, filter);
}

template <size_t Rows, size_t Vectors, LineKind Kind>
GLUFUSE_INLINE void MultiplyLineTile(const LineProducts& line, size_t pixel, size_t filter) {
  if constexpr (Rows == kPixelTileRows) {
    const bool is_plain = line.source_count == 1 && (line.has_adjacent_taps || line.columns == 1) &&
                          line.rows &&
                          line.rows * line.columns * line.sources[0].channels <= kLineChunk;
    if (is_plain && AreInside(line, pixel, Rows))
      return MultiplyPlainTile<Rows, Vectors, Kind>(line, pixel, filter);
  }
  MultiplyAnyTile<Rows, Vectors, Kind>(line, pixel, filter);
}

template <size_t Rows, LineKind Kind>
GLUFUSE_INLINE void MultiplyLineWindows(const LineProducts& line, size_t pixel) {
  // With 16 SIMD lanes, one tile takes all the filters. No tile may pass the end of a half panel.
  if constexpr (kLanes == kHalfPanel) {
    if (line.filters > kPanelColumns) return MultiplyLineTile<Rows, 3, Kind>(line, pixel, 0);
    if (line.filters <= kHalfPanel) return MultiplyLineTile<Rows, 1, Kind>(line, pixel, 0);
  }
  static_assert(kLanes == kHalfPanel ? kTileVectors == 2
                                     : kHalfPanel % (kTileVectors * kLanes) == 0);
  for (size_t filter = 0; filter < line.filters; filter += kTileVectors * kLanes)
    MultiplyLineTile<Rows, kTileVectors, Kind>(line, pixel, filter);
}

// Only a small tile can fill a short line, and only a tall one has the time to prefetch.
template <size_t Rows>
GLUFUSE_INLINE void MultiplyWindowsOfItsKind(const LineProducts& line, size_t pixel) {
  if constexpr (Rows <= kMaxShortLine) {
    if (line.kind == LineKind::kShort)
      return MultiplyLineWindows<Rows, LineKind::kShort>(line, pixel);
  }
  if constexpr (Rows + 1 >= kPixelTileRows) {
    if (line.kind == LineKind::kStreamed)
      return MultiplyLineWindows<Rows, LineKind::kStreamed>(line, pixel);
  }
  MultiplyLineWindows<Rows, LineKind::kCached>(line, pixel);
}

// Lets a tile's residual arrive while the tile multiplies. Prefetching the output gains nothing.
GLUFUSE_INLINE void PrefetchResidual(const LineProducts& line, size_t first, size_t count) {
  for (size_t pixel = first; pixel < first + count; ++pixel) {
    const float* values = line.residual.data + pixel * line.residual.pixel_stride;
    for (size_t filter = 0; filter < line.filters; filter += kCacheLine / sizeof(float))
      Prefetch<2>(reinterpret_cast<uintptr_t>(values + filter));
  }
}

void MultiplyLine(const LineProducts& line) {
  size_t pixel = 0;
  ForEachPixelTile(line.pixels, [&](auto height) GLUFUSE_INLINE_LAMBDA {
    constexpr size_t kRows = decltype(height)::value;
    if (line.residual.data) PrefetchResidual(line, pixel, kRows);
    MultiplyWindowsOfItsKind<kRows>(line, pixel);
    pixel += kRows;
  });
}

}  // namespace
}  // namespace glufuse
