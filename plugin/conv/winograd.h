// Winograd's method, which needs a half or a quarter of the direct method's multiplications.
//
// The points mix all of a patch's pixels, so a NaN or the rounding error of a huge value would
// reach results whose windows do not hold it. Such a tile is computed directly instead.
//
// The transformed filters are up to four times as large as the weights, so a node keeps only small
// ones. Otherwise each run transforms them: at once if many tiles share them, and else piece by
// piece, just before each product.
#pragma once

#include "conv/direct.h"
#include "conv/tilings.h"

namespace glufuse {

// Transformed filters of up to this size are shared by all of a run's tasks.
constexpr size_t kMaxSharedFilterBytes = 16 << 20;

// A node keeps transformed filters if they take no more than this.
constexpr size_t kMaxKeptFilterBytes = 768 << 10;

// One run of the method.
class Winograd {
 public:
  Winograd(const Tiling& tiling, const Direct& direct, const ConvLimits& limits,
           const InstructionSet& set);

  bool FitsWorkspace() const { return block_ > 0 && direct_.PixelBytes() <= limits_.worker_bytes; }
  // Estimates the run's time, in multiply-adds. It depends on the sizes alone, so that the choice
  // of a method, and with it the rounding, is the same on every processor.
  double Cost() const;
  size_t FilterBytes() const { return panels_ * points_ * MatrixFloats() * sizeof(float); }
  bool KeepsFilters() const { return FilterBytes() <= kMaxKeptFilterBytes; }
  FilterKey Key() const { return tiling_.Key(); }
  // Returns how many multiply-adds its products have.
  size_t Work() const { return tiling_.Tiles() * (FilterBytes() / sizeof(float)); }
  // Whether it transforms the filters into the shared workspace, of which a node has only one.
  bool NeedsSharedWorkspace() const { return shares_filters_ && !KeepsFilters(); }
  void TransformAllFilters(Context& context, bool is_parallel, float* matrices) const;
  // `kept` holds the result of TransformAllFilters if KeepsFilters(), and is null otherwise.
  void Run(Context& context, const OutlierGuard& guard, const float* kept,
           bool may_use_threads) const;

 private:
  struct Block;

  bool IsParallel() const { return Work() >= kMinParallelConvWork; }
  size_t InputFloats(size_t tiles) const;
  // The scratch for a block of tiles: their points, and their sums for one panel.
  // passes/glufuse/families/convolution/plan.py leaves room for it.
  size_t BlockBytes(size_t tiles) const;
  size_t BlockOf(size_t extra_bytes, bool is_largest) const;
  size_t MatrixFloats() const { return K_ * kPanelColumns; }
  size_t PieceFloats() const;
  void TransformFilters(size_t panel, size_t row, size_t k, float* points, size_t stride) const;
  size_t TransformInput(Tile* tiles, size_t count, const OutlierGuard& guard, float* points,
                        Tile* outliers) const;
  void RunPanels(const Block& block, size_t begin, size_t end) const;
  void Finish(const Block& block, size_t panel) const;
  void PrefetchShare(const Block& block, size_t panel, size_t point) const;
  void MultiplyShared(const Block& block, size_t panel, Product& product) const;
  void MultiplyFewTiles(const Block& block, size_t panel) const;
  void MultiplyByPieces(const Block& block, size_t panel, Product& product) const;

  const Tiling& tiling_;
  const Direct& direct_;
  const ConvLimits& limits_;
  const FloatKernels& floats_;
  size_t K_, panels_, points_;
  size_t block_;                       // how many tiles a task takes at a time
  size_t tile_stride_, point_stride_;  // within the points of a block
  bool prefetches_, shares_filters_;
};

}  // namespace glufuse
