// The two ways in which Winograd's method cuts a convolution into tiles. A tile's patch is the
// input pixels that its windows read. The input transform turns a patch into points, and each point
// has a matrix product of its own.
#pragma once

#include "conv/outlier_guard.h"

namespace glufuse {

// A tile, given by its first pixel in the output.
struct Tile {
  size_t batch, top, left;
};

class Tiling {
 public:
  virtual ~Tiling() = default;

  bool IsSquare() const { return point_rows > 1; }
  size_t Points() const { return point_rows * kPatchSide; }
  size_t PaddedK() const { return RoundUp(K, kKStep); }
  size_t Tiles() const { return convolution.batches * down * across; }

  // Writes the tiles from index `first` on.
  virtual void List(size_t first, size_t count, Tile* tiles) const = 0;
  virtual Rectangle PixelsOf(const Tile& tile) const = 0;
  // Writes a tile's points, which are `stride` apart. Returns whether the guard allows Winograd's
  // method for its patch. `zeros` is one pixel of the padding.
  virtual bool TransformInput(const Tile& tile, const OutlierGuard& guard, const float* zeros,
                              float* points, size_t stride) const = 0;
  // Prefetches the pixels of a tile's patch that the tiles before it do not read.
  virtual void PrefetchInput(const Tile&) const {}
  // Writes the six points of one row as [point][k][column], for at most a chunk of K from `k` on.
  virtual void TransformFilters(size_t panel, size_t row, size_t k, size_t count, float* points,
                                size_t stride) const = 0;
  // Turns a panel's sums at each point into the tile's pixels, row by row.
  virtual void TransformOutput(const float* sums, size_t stride, size_t columns,
                               float* pixels) const = 0;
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
  SquareTiling(const Convolution&, const Filters&, const ConvKernels&);

  void List(size_t first, size_t count, Tile* tiles) const override;
  Rectangle PixelsOf(const Tile&) const override;
  bool TransformInput(const Tile&, const OutlierGuard&, const float*, float*,
                      size_t) const override;
  void TransformFilters(size_t, size_t, size_t, size_t, float*, size_t) const override;
  void TransformOutput(const float*, size_t, size_t, float*) const override;
  const float* TapAt(size_t panel, size_t k, size_t tap) const override;
};

// F(4, 3) along one axis: a tile is four pixels that lie one dilation apart, and has six points. A
// longer filter is cut into groups of three taps. K runs over the taps along the other axis, then
// the groups, then the channels.
class LineTiling final : public Tiling {
 public:
  static bool Suits(const Axis& along);
  LineTiling(const Convolution&, const Filters&, const ConvKernels&, bool is_vertical);

  void List(size_t first, size_t count, Tile* tiles) const override;
  Rectangle PixelsOf(const Tile&) const override;
  bool TransformInput(const Tile&, const OutlierGuard&, const float*, float*,
                      size_t) const override;
  void PrefetchInput(const Tile&) const override;
  void TransformFilters(size_t, size_t, size_t, size_t, float*, size_t) const override;
  void TransformOutput(const float*, size_t, size_t, float*) const override;
  const float* TapAt(size_t panel, size_t k, size_t tap) const override;

 private:
  size_t CountAt(size_t start) const;

  bool is_vertical_;
  const Axis &along_, &other_;
  Taps lines_;  // the live taps along the other axis
  size_t groups_;
};

}  // namespace glufuse
