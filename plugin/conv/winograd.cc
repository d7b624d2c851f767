#include "conv/winograd.h"

#include "host/workers.h"

namespace glufuse {
namespace {

// One cache line of padding keeps the points, and the rows of a product, out of each other's cache
// sets.
constexpr size_t kSkew = kLineFloats;
constexpr size_t kWantedTasks = 16, kCachedFilterBytes = 400 << 10;
constexpr size_t kMinPairedTiles = 16, kMaxPairedTiles = kWantedTasks * kMaxTileRows;
// Filters beyond this size come from outside the L2 cache, so few blocks should read them.
constexpr size_t kStreamedFilterBytes = 1 << 20;
// From this K on, the rows of one product lie together, so that it prefetches the next one's. Below
// it the input transform takes more of the time, and is faster if a tile's points lie together.
constexpr size_t kMinKByPoint = 128;

size_t PointFloats(size_t tiles) { return tiles * kPanelColumns + kSkew; }

}  // namespace

// The tiles of a block that the guard allows, and the memory for their products.
struct Winograd::Block {
  const Tile* tiles;
  size_t count;
  const float* points;    // [tile][point][k] or [point][tile][k]
  float* sums;            // [point][tile][column]
  const float* matrices;  // [panel][point][k][column], or null if the filters are not shared
  float* pieces;          // Otherwise, room for one chunk of one row of points.
  const Tile* next;       // The tiles of the next block, if their input is worth prefetching.
  size_t next_count;
};

Winograd::Winograd(const Tiling& tiling, const Direct& direct, const ConvLimits& limits,
                   const InstructionSet& set)
    : tiling_(tiling),
      direct_(direct),
      limits_(limits),
      floats_(*set.floats),
      K_(tiling.PaddedK()),
      panels_(tiling.filters.Panels()),
      points_(tiling.Points()),
      block_(BlockOf(0, false)),
      // Square tiles have so much arithmetic that prefetching costs more than it saves.
      prefetches_(!tiling.IsSquare() && tiling.convolution.PaysToPrefetch()) {
  const bool fits = FilterBytes() <= std::min(limits.shared_bytes, kMaxSharedFilterBytes);
  // Shared filters travel between the cores in every run, so a few blocks each transform their own.
  // That takes longer for square tiles, so fewer blocks of them may do it.
  const size_t few = tiling.IsSquare() ? 2 : 8;
  const size_t largest = BlockOf(kPatchSide * PieceFloats() * sizeof(float), true);
  shares_filters_ = KeepsFilters() || (fits && tiling.Tiles() > few * std::max(block_, largest));
  if (!shares_filters_) block_ = largest;
  const bool is_by_point = K_ >= kMinKByPoint;
  tile_stride_ = is_by_point ? K_ : points_ * K_ + kSkew;
  point_stride_ = is_by_point ? block_ * K_ + kSkew : K_;
}

size_t Winograd::InputFloats(size_t tiles) const {
  return tiles * points_ * K_ + (K_ >= kMinKByPoint ? points_ : tiles) * kSkew;
}

size_t Winograd::BlockBytes(size_t tiles) const {
  return sizeof(float) * (InputFloats(tiles) + points_ * PointFloats(tiles));
}

size_t Winograd::PieceFloats() const { return std::min(K_, kChunkK) * kPanelColumns + kSkew; }

// Returns how many tiles make a block, or 0 if none fits. Each block reads all the weights, so a
// small number of tiles is not divided. If it also transforms them, it should be the largest.
size_t Winograd::BlockOf(size_t extra_bytes, bool is_largest) const {
  const size_t fixed = BlockBytes(0), each = BlockBytes(1) - fixed;
  const size_t room = limits_.worker_bytes - std::min(limits_.worker_bytes, fixed + extra_bytes);
  const size_t max = std::min({room / each, limits_.pixels / tiling_.tile_pixels, kMaxBlockTiles});
  const size_t tiles = tiling_.Tiles(), step = floats_.tile_rows;
  if (max == 0) return 0;
  // Filters that stay in the cache cost little to read again, and a small block stays there too.
  const bool are_cached = FilterBytes() <= kCachedFilterBytes;
  // A few blocks must be equal and come in pairs, or one thread would wait for another.
  if (are_cached && IsParallel() && tiles >= kMinPairedTiles && tiles <= kMaxPairedTiles)
    return CeilDiv(tiles, RoundUp(CeilDiv(tiles, std::min(max, 3 * kMaxTileRows)), 2));
  if (tiles <= max) return tiles;
  if (is_largest || FilterBytes() > kStreamedFilterBytes)
    return CeilDiv(tiles, CeilDiv(tiles, max));
  const size_t share = are_cached ? std::min(tiles / 4, 2 * kMaxTileRows) : tiles / kWantedTasks;
  const size_t wanted = RoundUp(std::max(share, kMaxTileRows), step);
  return std::min(wanted, max < step ? max : max / step * step);
}

double Winograd::Cost() const {
  // These are the costs of a value in the input and output transforms, and of starting a tile.
  constexpr size_t kInputCost = 8, kOutputCost = 6;
  // It starts sooner than the direct method, whose driver also plans the blocks and their copies.
  constexpr size_t kStartCost = kSetupCost / 2;
  const double tile_cost = tiling_.IsSquare() ? 3000 : 1800;
  // Transforming the filters takes as long as multiplying this many tiles by them.
  double filter_tiles = tiling_.IsSquare() && tiling_.Tiles() <= 4 ? 3.5 : 9;
  if (KeepsFilters()) filter_tiles = tiling_.IsSquare() ? 2 : 3;  // only reading them
  const double N = double(ChargedColumns(tiling_.filters)), K = double(K_),
               tiles = double(tiling_.Tiles());
  const double points = double(points_);
  return points * (K * N * (tiles + filter_tiles) + double(panels_ * kProductCost)) +
         tiles * (points * (K * kInputCost + N * kOutputCost) + tile_cost) + kStartCost;
}

void Winograd::Run(Context& context, const OutlierGuard& guard, const float* kept,
                   bool may_use_threads) const {
  const size_t tiles = tiling_.Tiles(), blocks = CeilDiv(tiles, block_);
  const bool is_parallel = may_use_threads && IsParallel();
  Scratch shared(context, NeedsSharedWorkspace() ? FilterBytes() : 0);
  if (shared.floats()) TransformAllFilters(context, is_parallel, shared.floats());
  const float* matrices = kept ? kept : shared.floats();

  const size_t block_bytes = BlockBytes(block_);
  const size_t piece_bytes = shares_filters_ ? 0 : kPatchSide * PieceFloats() * sizeof(float);
  const size_t direct_pixels =
      std::min(tiling_.tile_pixels, limits_.worker_bytes / direct_.PixelBytes());
  WorkerScratch workers(context,
                        std::max(block_bytes + piece_bytes, direct_pixels * direct_.PixelBytes()));
  // Threads that share a block each transform it, so a small run keeps its blocks whole.
  const size_t tasks =
      blocks > 1 ? std::clamp<size_t>(Work() / kMinParallelWork, 1, kWantedTasks) : kWantedTasks;
  const size_t range = is_parallel ? CeilDiv(panels_, CeilDiv(tasks, blocks)) : panels_;
  const size_t ranges = CeilDiv(panels_, range), items = blocks * ranges;

  // A task goes on to those later ranges of its block that no other task has claimed, since it
  // holds the block's points. With several ranges, there are fewer items than flags.
  std::atomic<bool> claimed[2 * kWantedTasks] = {};
  const auto claim = [&](size_t item) {
    return ranges == 1 || (!claimed[item] && !claimed[item].exchange(true));
  };
  const auto run = [&](size_t item, float* scratch) {
    const size_t first = item / ranges * block_, count = std::min(block_, tiles - first);
    Tile listed[kMaxBlockTiles], outliers[kMaxBlockTiles], next[kMaxBlockTiles];
    // A small input often lies in the calling thread's cache, since that thread starts first.
    const bool fetches_input = !prefetches_ && std::this_thread::get_id() != context.caller;
    size_t allowed = 0;
    for (size_t begin = item % ranges * range; begin < panels_; begin += range, ++item) {
      if (!claim(item)) continue;
      const size_t end = std::min(panels_, begin + range);
      if (allowed < count) {  // This is the first range, or outliers have overwritten the points.
        tiling_.List(first, count, listed);
        for (size_t i = 0; fetches_input && i < count; ++i) tiling_.PrefetchInput(listed[i]);
        allowed = TransformInput(listed, count, guard, scratch, outliers);
      }
      const size_t next_count =
          prefetches_ && end == panels_ ? std::min(block_, tiles - first - count) : 0;
      if (next_count) tiling_.List(first + count, next_count, next);
      RunPanels({listed, allowed, scratch, scratch + InputFloats(block_), matrices,
                 scratch + block_bytes / sizeof(float), next, next_count},
                begin, end);
      for (size_t i = 0; i < count - allowed; ++i)
        direct_.RunRectangle(tiling_.PixelsOf(outliers[i]), begin, end, scratch, direct_pixels);
    }
  };
  const size_t grain = is_parallel ? CeilDiv(items, kMaxTasks) : items;
  ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
    workers.With([&](float* scratch) {
      for (size_t item = begin; item < end; ++item) run(item, scratch);
    });
  });
}

// Keeps only the tiles that the guard allows, with their points, and returns how many they are.
size_t Winograd::TransformInput(Tile* tiles, size_t count, const OutlierGuard& guard, float* points,
                                Tile* outliers) const {
  const auto copy = tiling_.kernels.copy;
  for (size_t i = 0; tiling_.K < K_ && i < count; ++i)
    copy({nullptr, 0, points + i * tile_stride_ + K_ - kKStep, point_stride_, kKStep, points_});
  Magnitudes largest[kMaxBlockTiles];
  std::fill_n(largest, count, Magnitudes{});
  tiling_.TransformInput(tiles, count, guard, {points, tile_stride_, point_stride_}, largest);
  size_t allowed = 0;
  for (size_t i = 0; i < count; ++i) {
    if (!guard.Allows(largest[i], tiling_.MiddlePixels())) {
      *outliers++ = tiles[i];
      continue;
    }
    if (allowed < i) {
      copy({points + i * tile_stride_, point_stride_, points + allowed * tile_stride_,
            point_stride_, K_, points_});
    }
    tiles[allowed++] = tiles[i];
  }
  return allowed;
}

// Transforms one chunk of K from `k` on, with the zeros that pad K.
void Winograd::TransformFilters(size_t panel, size_t row, size_t k, float* points,
                                size_t stride) const {
  const size_t count = std::min(kChunkK, tiling_.K - k), padded = RoundUp(count, kKStep);
  tiling_.TransformFilters(panel, row, k, count, points, stride);
  if (count == padded) return;
  tiling_.kernels.copy({nullptr, 0, points + count * kPanelColumns, stride,
                        (padded - count) * kPanelColumns, kPatchSide});
}

void Winograd::TransformAllFilters(Context& context, bool is_parallel, float* matrices) const {
  const size_t chunks = CeilDiv(K_, kChunkK), items = panels_ * chunks;
  const size_t cost = points_ * std::min(K_, kChunkK) * kPanelColumns / kAdditionsPerElement;
  const size_t grain = is_parallel ? Grain(items, cost, 1) : items;
  ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
    for (size_t item = begin; item < end; ++item) {
      const size_t panel = item / chunks, k = item % chunks * kChunkK;
      for (size_t row = 0; row < tiling_.point_rows; ++row) {
        float* first = matrices + (panel * points_ + row * kPatchSide) * MatrixFloats();
        TransformFilters(panel, row, k, first + k * kPanelColumns, MatrixFloats());
      }
    }
  });
}

void Winograd::RunPanels(const Block& block, size_t begin, size_t end) const {
  Product product = {};
  product.panel.type = Type::kFloat32;
  product.row_count = block.count;
  product.single_row = tiling_.Tiles() == 1;
  product.row_stride = tile_stride_ * sizeof(float);
  product.chunk_stride = sizeof(FloatChunk);
  for (size_t panel = begin; block.count && panel < end; ++panel) {
    product.columns = tiling_.filters.Columns(panel);
    if (block.matrices) {
      MultiplyShared(block, panel, product);
    } else if (tiling_.IsSquare() && block.count <= tiling_.kernels.max_few_tiles) {
      MultiplyFewTiles(block, panel);
    } else {
      MultiplyByPieces(block, panel, product);
    }
    Finish(block, panel);
  }
}

// Runs the output transform and the epilogue. Tiles that continue one line share a call of the
// epilogue, since four pixels are too few to overlap the steps of an activation.
void Winograd::Finish(const Block& block, size_t panel) const {
  constexpr size_t kMaxTiles = 12;
  alignas(kCacheLine) float pixels[kMaxTiles * kTileSide * kPanelColumns];
  const size_t columns = tiling_.filters.Columns(panel);
  for (size_t first = 0; first < block.count;) {
    const TileRun run =
        tiling_.RunOf(block.tiles + first, std::min(kMaxTiles, block.count - first));
    tiling_.TransformOutput(block.sums + first * kPanelColumns, PointFloats(block.count), columns,
                            run.tiles, pixels);
    tiling_.convolution.Finish(tiling_.kernels, {pixels, kPanelColumns, kTileSide * kPanelColumns},
                               run.pixels, panel * kPanelColumns, columns);
    first += run.tiles;
  }
}

void Winograd::MultiplyShared(const Block& block, size_t panel, Product& product) const {
  product.k_count = K_;
  for (size_t point = 0; point < points_; ++point) {
    const float* weights = block.matrices + (panel * points_ + point) * MatrixFloats();
    product.panel.weights = weights;
    product.next_read = reinterpret_cast<uintptr_t>(weights + MatrixFloats());
    product.rows = block.points + point * point_stride_;
    product.sums = block.sums + point * PointFloats(block.count);
    if (prefetches_) PrefetchShare(block, panel, point);
    floats_.dense.multiply(product);
  }
}

// Each point's product covers the wait for a share of what the transforms will read and write next.
void Winograd::PrefetchShare(const Block& block, size_t panel, size_t point) const {
  for (size_t i = point; i < block.count; i += points_) {
    tiling_.convolution.Prefetch(tiling_.PixelsOf(block.tiles[i]), panel * kPanelColumns,
                                 tiling_.filters.Columns(panel));
  }
  for (size_t i = point; panel + 1 == panels_ && i < block.next_count; i += points_) {
    tiling_.PrefetchInput(block.next[i]);
  }
}

// This and MultiplyByPieces add the products in the same order as MultiplyShared does.
void Winograd::MultiplyFewTiles(const Block& block, size_t panel) const {
  const Filters& filters = tiling_.filters;
  for (size_t k = 0; k < tiling_.K; k += kChunkK) {
    const bool is_last = k + kChunkK >= tiling_.K;
    tiling_.kernels.winograd_few_tiles({
        .taps = filters.At(panel, 0, k),
        .tap_stride = filters.channels * kPanelColumns,
        .k_count = std::min(kChunkK, tiling_.K - k),
        .columns = filters.Columns(panel),
        .points = block.points + k,
        .tiles = block.count,
        .tile_stride = tile_stride_,
        .point_stride = point_stride_,
        .sums = block.sums,
        .sum_stride = PointFloats(block.count),
        .accumulate = k > 0,
        .next_taps =
            filters.At(std::min(panel + is_last, panels_ - 1), 0, is_last ? 0 : k + kChunkK),
    });
  }
}

void Winograd::MultiplyByPieces(const Block& block, size_t panel, Product& product) const {
  // The products of a chunk prefetch the next chunk's taps, at even distances.
  const size_t spacing = tiling_.IsSquare() ? 4 : 2;
  for (size_t k = 0; k < K_; k += kChunkK) {
    const bool is_last = k + kChunkK >= K_;
    const size_t next_panel = std::min(panel + is_last, panels_ - 1);
    product.k_count = std::min(kChunkK, K_ - k);
    product.accumulate = k > 0;
    for (size_t point = 0; point < points_; ++point) {
      const size_t place = point % kPatchSide;
      if (place == 0) TransformFilters(panel, point / kPatchSide, k, block.pieces, PieceFloats());
      const float* weights = block.pieces + place * PieceFloats();
      const float* next =
          point % spacing ? nullptr
                          : tiling_.TapAt(next_panel, is_last ? 0 : k + kChunkK, point / spacing);
      product.panel.weights = weights;
      product.next_read = reinterpret_cast<uintptr_t>(next ? next : weights);
      product.rows = block.points + point * point_stride_ + k;
      product.sums = block.sums + point * PointFloats(block.count);
      if (prefetches_ && is_last) PrefetchShare(block, panel, point);
      floats_.dense.multiply(product);
    }
  }
}

}  // namespace glufuse
