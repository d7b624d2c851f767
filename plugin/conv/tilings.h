// The two ways in which Winograd's method cuts a convolution into tiles. A tile's patch is the
// input pixels that its windows read. The input transform turns a patch into points, and each point
// has a matrix product of its own.
#pragma once

#include <array>

#include "conv/outlier_guard.h"

namespace glufuse {

// A task takes at most this many tiles at a time, whatever the plan allows.
constexpr size_t kMaxBlockTiles = 60;

// A tile, given by its first pixel in the output.
struct Tile {
  size_t batch, top, left;
};

// Some tiles and their pixels.
struct TileRun {
  Rectangle pixels;
  size_t tiles;
};

// Tilings of one node have the same transformed filters if they have the same key.
using FilterKey = std::array<size_t, 3>;

class Tiling {
 public:
  virtual ~Tiling() = default;

  bool IsSquare() const { return point_rows > 1; }
  size_t MiddlePixels() const { return IsSquare() ? kMiddlePixels : 2; }
  size_t Points() const { return point_rows * kPatchSide; }
  size_t PaddedK() const { return RoundUp(K, kKStep); }
  size_t Tiles() const { return convolution.batches * down * across; }

  // Writes the tiles from index `first` on.
  virtual void List(size_t first, size_t count, Tile* tiles) const = 0;
  virtual Rectangle PixelsOf(const Tile& tile) const = 0;
  // Returns the first of these tiles, with as many of the others as continue its line.
  virtual TileRun RunOf(const Tile* tiles, size_t) const { return {PixelsOf(tiles[0]), 1}; }
  // Writes the points of some tiles, and the magnitudes that the guard needs of each.
  virtual void TransformInput(const Tile* tiles, size_t count, const OutlierGuard& guard,
                              TilePoints points, Magnitudes* largest) const = 0;
  // Prefetches the pixels of a tile's patch that the tiles before it do not read.
  virtual void PrefetchInput(const Tile&) const {}
  // Writes the six points of one row as [point][k][column], for at most a chunk of K from `k` on.
  virtual void TransformFilters(size_t panel, size_t row, size_t k, size_t count, float* points,
                                size_t stride) const = 0;
  // Turns a panel's sums at each point into pixels, tile by tile and row by row.
  virtual void TransformOutput(const float* sums, size_t stride, size_t columns, size_t tiles,
                               float* pixels) const = 0;
  virtual FilterKey Key() const = 0;
  // Returns the weights of one of the taps that index `k` is made from, or null past the last tap.
  virtual const float* TapAt(size_t panel, size_t k, size_t tap) const = 0;

  const Convolution& convolution;
  const Filters& filters;
  const ConvKernels& kernels;
  size_t point_rows = 1, tile_pixels = kTileSide;
  size_t K = 0;                 // of each point's product
  size_t down = 0, across = 0;  // the tiles of one image

 protected:
  Tiling(const Convolution& problem, const Filters& weights, const ConvKernels& table)
      : convolution(problem), filters(weights), kernels(table) {}

  // Lists tiles whose top and left are top_of(row) and left_of(column).
  template <class Top, class Left>
  void ListWith(size_t first, size_t count, Tile* tiles, Top top_of, Left left_of) const {
    size_t column = first % across, row = first / across % down, batch = first / across / down;
    for (size_t index = 0; index < count; ++index) {
      tiles[index] = {batch, top_of(row), left_of(column)};
      if (++column == across) column = 0, ++row;
      if (row == down) row = 0, ++batch;
    }
  }

  size_t FirstPixel(const Tile& tile) const {
    const Window& window = convolution.window;
    return (tile.batch * window.y.output + tile.top) * window.x.output + tile.left;
  }
};

// F(4x4, 3x3): a tile is 4x4 pixels, and has 36 points over the channels.
class SquareTiling final : public Tiling {
 public:
  static bool Suits(const Window& window);
  // `zeros` is one pixel of the padding.
  SquareTiling(const Convolution&, const Filters&, const ConvKernels&, const float* zeros);

  void List(size_t first, size_t count, Tile* tiles) const override;
  Rectangle PixelsOf(const Tile&) const override;
  void TransformInput(const Tile*, size_t, const OutlierGuard&, TilePoints,
                      Magnitudes*) const override;
  void TransformFilters(size_t, size_t, size_t, size_t, float*, size_t) const override;
  void TransformOutput(const float*, size_t, size_t, size_t, float*) const override;
  const float* TapAt(size_t panel, size_t k, size_t tap) const override;
  FilterKey Key() const override { return {}; }

 private:
  void TransformPatch(const Tile&, const OutlierGuard&, float* points, size_t stride,
                      Magnitudes& largest) const;

  const float* zeros_;
};

// F(4, 3) along one axis: a tile is four pixels that lie one dilation apart, and has six points. A
// longer filter is cut into groups of three taps. K runs over the taps along the other axis, then
// the groups, then the channels.
class LineTiling final : public Tiling {
 public:
  static bool Suits(const Axis& along);
  LineTiling(const Convolution&, const Filters&, const ConvKernels&, bool is_vertical);
  // Returns the tiling of one row of each image. It leaves out that row's taps in the padding.
  LineTiling OnlyRow(size_t row) const;

  void List(size_t first, size_t count, Tile* tiles) const override;
  Rectangle PixelsOf(const Tile&) const override;
  void TransformInput(const Tile*, size_t, const OutlierGuard&, TilePoints,
                      Magnitudes*) const override;
  TileRun RunOf(const Tile*, size_t) const override;
  void PrefetchInput(const Tile&) const override;
  void TransformFilters(size_t, size_t, size_t, size_t, float*, size_t) const override;
  void TransformOutput(const float*, size_t, size_t, size_t, float*) const override;
  const float* TapAt(size_t panel, size_t k, size_t tap) const override;
  FilterKey Key() const override { return {is_vertical_, lines_.begin, lines_.end}; }

 private:
  size_t CountAt(size_t start) const;
  size_t CountAlike(const Tile* tiles, size_t count) const;
  void TransformAlike(const Tile*, size_t, const OutlierGuard&, TilePoints, Magnitudes*) const;

  bool is_vertical_;
  const Axis &along_, &other_;
  Taps lines_;  // the live taps along the other axis
  size_t groups_;
  size_t first_row_ = 0;
};

}  // namespace glufuse
