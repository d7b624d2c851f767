// Rows times a dense panel with AVX2. In its 16 registers of 8 lanes a tall tile covers only half
// of a panel's width, and so skips cache lines. All tiles therefore take one chunk while it is in
// the L1 cache, and prefetch the next chunk into that cache. Products are summed in the same order
// as in float_products.h.
#pragma once

#include "kernels/gemm/epilogues.h"
#include "kernels/gemm/float_products.h"

namespace glufuse {
namespace {

// The first chunk's sums are added to these zeros. A branch instead would be mispredicted, which
// costs a few percent.
alignas(kCacheLine) constexpr float kNoSums[kTileRows * kPanelColumns] = {};

// Calls step(sum, place) on each vector of a tile, where `place` is its offset among a panel's
// sums.
template <size_t Rows, size_t Vectors, class Step>
GLUFUSE_INLINE void ForEachPlace(Floats (&sums)[Rows][Vectors], Step step) {
  ForEachSum<Rows, 1>(sums, [&](Floats& sum, size_t row, size_t column)
                                GLUFUSE_INLINE_LAMBDA { step(sum, row * kPanelColumns + column); });
}

// When two tiles alternate, each takes this much of K before the other runs.
constexpr size_t kTurnK = 32;

// Multiplies the register tiles of one chunk, from the first row down.
template <class Chunk, size_t Vectors, size_t PrefetchBytes>
class ChunkTiles {
 public:
  GLUFUSE_INLINE ChunkTiles(const Product& product, size_t done, WeightPrefetcher& prefetcher)
      : k_count_(Min(kChunkK, product.k_count - done)),
        weights_(product.panel, product.k_begin + done, k_count_),
        columns_(product.columns),
        rows_(static_cast<const char*>(RowsAt(product, done))),
        stride_(product.row_stride),
        totals_(product.sums),
        earlier_(product.accumulate || done ? totals_ : kNoSums),
        earlier_stride_(earlier_ == totals_ ? kPanelColumns : 0),
        prefetcher_(prefetcher) {}

  template <size_t Rows>
  GLUFUSE_INLINE void Multiply(size_t tiles) {
    for (; tiles; --tiles) {
      size_t first = 0;
      do {
        Floats sums[Rows][Vectors] = {};
        AddPass(sums, 0, first, 0, k_count_);
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row)
          SumChains<1, std::is_same_v<Chunk, PairedChunk>>(sums + row);
        ForEachPlace(sums, [&](Floats sum, size_t place)
                               GLUFUSE_INLINE_LAMBDA { AddToTotals(sum, first + place); });
        first += Vectors * kLanes;
      } while (Vectors < kPanelVectors && first < columns_);
      rows_ += Rows * stride_;
      totals_ += Rows * kPanelColumns;
      earlier_ += Rows * earlier_stride_;
    }
  }

  // For two short tiles of the panel's whole width. They alternate, because memory would be idle
  // while the second one took a whole chunk.
  template <size_t Rows>
  GLUFUSE_INLINE void MultiplyInTurns() {
    if (k_count_ < kChunkK) return Multiply<Rows>(2);
    alignas(kCacheLine) float kept[2 * Rows * kPanelColumns];
    Floats sums[Rows][Vectors];
    // If this loop is unrolled, GCC moves the sums from register to register.
#pragma GCC unroll 1
    for (size_t turn = 0; turn < 2 * kChunkK / kTurnK; ++turn) {
      float* own = kept + turn % 2 * Rows * kPanelColumns;
      const float* start = turn < 2 ? kNoSums : own;
      ForEachPlace(sums, [&](Floats& sum, size_t place)
                             GLUFUSE_INLINE_LAMBDA { sum = Load<Floats>(start + place); });
      AddPass(sums, turn % 2 * Rows, 0, turn / 2 * kTurnK, kTurnK);
      ForEachPlace(
          sums, [&](Floats sum, size_t place) GLUFUSE_INLINE_LAMBDA { Store(sum, own + place); });
    }
    GLUFUSE_UNROLL
    for (size_t place = 0; place < 2 * Rows * kPanelColumns; place += kLanes) {
      AddToTotals(Load<Floats>(kept + place), place);
    }
  }

 private:
  static GLUFUSE_INLINE Floats Read(const Chunk& weights, size_t j, size_t column) {
    if constexpr (std::is_same_v<Chunk, PairedChunk>) {
      if (column / kLanes % 2 == 0)
        return (Floats)LowHalves(Load<Words>(weights.AddressOf(j, column)));
    }
    return weights.At(0, j, column);
  }

  // Adds the products for [k, k + k_count) to the sums, which start at row `top` and column
  // `first`.
  template <size_t Rows>
  GLUFUSE_INLINE void AddPass(Floats (&sums)[Rows][Vectors], size_t top, size_t first, size_t k,
                              size_t k_count) {
    RowCursor<Rows> rows(rows_ + top * stride_ + k * sizeof(float), stride_);
    Chunk weights = weights_;
    weights.Skip(k, first);
    const auto* const end = weights.AddressOf(k_count, 0);
    do {
      GLUFUSE_UNROLL
      for (size_t j = 0; j < kKStep; ++j) {
        prefetcher_.StepPart<PrefetchBytes, 1>(j);
        AddOuterProduct<Rows, Vectors>(
            [&](size_t row, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[row][v]; },
            [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows.At(row); },
            [&](size_t v) GLUFUSE_INLINE_LAMBDA { return Read(weights, j, v * kLanes); });
        rows.Step();
      }
      weights.Skip(kKStep, 0);
    } while (weights.AddressOf(0, 0) != end);
    ForEachPlace(sums, [](Floats& sum, size_t) GLUFUSE_INLINE_LAMBDA { Settle(sum); });
  }

  GLUFUSE_INLINE void AddToTotals(Floats sum, size_t place) {
    Store(sum + Load<Floats>(earlier_ + place), totals_ + place);
  }

  size_t k_count_;
  Chunk weights_;
  size_t columns_;
  const char* rows_;
  size_t stride_;
  float* totals_;
  const float* earlier_;
  size_t earlier_stride_;
  WeightPrefetcher& prefetcher_;
};

// Calls multiply(tiles) on each chunk. That makes `passes` passes over the chunk, each of which
// takes `turn` of K at a time.
template <class Chunk, size_t Vectors, size_t PrefetchBytes, class Multiply>
__attribute__((noinline)) void ForEachChunk(const Product& product, size_t passes, size_t turn,
                                            Multiply multiply) {
  // If a stream is prefetched any further ahead than this, it competes with the hardware
  // prefetcher.
  constexpr size_t kStreamSlack = 512;
  const auto address_of = [&](size_t k) {
    return reinterpret_cast<uintptr_t>(product.panel.weights) +
           (product.k_begin + k) / kKStep * Chunk::kStepBytes;
  };
  WeightPrefetcher prefetcher(product, Chunk::kStepBytes, passes);
  prefetcher.MoveTo(address_of(0) + kStreamSlack);
  prefetcher.Lead(turn / kKStep * Chunk::kStepBytes, passes);
  for (size_t done = 0; done < product.k_count; done += kChunkK) {
    const bool is_last = done + kChunkK >= product.k_count;
    if (!product.streams)
      prefetcher.MoveTo(is_last ? product.next_read : address_of(done + kChunkK));
    if (is_last) PrefetchDestination(product.destination, 0, product.row_count);
    multiply(ChunkTiles<Chunk, Vectors, PrefetchBytes>(product, done, prefetcher));
  }
  if (product.destination.out) StoreResults(product.sums, product.row_count, product.destination);
  const auto [call, context] = product.on_tile_done;
  if (call) call(context, 0, product.row_count);
}

// Multiplies in `count` tiles, each of `Rows` rows or one fewer.
template <class Chunk, size_t Rows, size_t PrefetchBytes>
GLUFUSE_INLINE void MultiplyEvenly(const Product& product, size_t count) {
  constexpr size_t kVectors = VectorsFor(Rows);
  const size_t tall = product.row_count - count * (Rows - 1);
  ForEachChunk<Chunk, kVectors, PrefetchBytes>(product, count * kPanelVectors / kVectors, kChunkK,
                                               [=](auto tiles) GLUFUSE_INLINE_LAMBDA {
                                                 tiles.template Multiply<Rows>(tall);
                                                 tiles.template Multiply<Rows - 1>(count - tall);
                                               });
}

// Multiplies in as few tiles of at most `MaxRows` rows as possible. There must be at least two.
template <class Chunk, size_t MaxRows, size_t PrefetchBytes>
GLUFUSE_INLINE void MultiplyInTiles(const Product& product) {
  const size_t count = (product.row_count + MaxRows - 1) / MaxRows;
  if (product.row_count > count * (MaxRows - 1))
    return MultiplyEvenly<Chunk, MaxRows, PrefetchBytes>(product, count);
  MultiplyEvenly<Chunk, MaxRows - 1, PrefetchBytes>(product, count);
}

// Returns false and does nothing where float_products.h was measured to be as fast.
template <class Chunk>
GLUFUSE_INLINE bool MultiplyByChunks(const Product& product) {
  constexpr bool kApplies = kLanes == 8 && kTileRows == 6;
  constexpr size_t kHalfStep = Chunk::kStepBytes / 2;
  const size_t rows = product.row_count;
  // The results are stored in one burst, and only a product with a large K hides that.
  constexpr size_t kMinKPerRow = 8;
  if (product.destination.out && product.k_count < rows * kMinKPerRow) return false;
  if constexpr (kApplies && std::is_same_v<Chunk, PairedChunk>) {
    if (rows < 7 || rows > 64) return false;
    // Five rows leave registers for the masks that decode a pair.
    MultiplyInTiles<Chunk, 5, kHalfStep / 2>(product);
    return true;
  } else if constexpr (kApplies && std::is_same_v<Chunk, Decoded>) {
    const bool is_half_empty = product.columns <= kPanelColumns / 2;
    if (rows < 4 || rows == 5 || (is_half_empty && rows < 10)) return false;
    if (rows == 4) {
      ForEachChunk<Chunk, kPanelVectors, kHalfStep>(
          product, 2, kTurnK,
          [](auto tiles) GLUFUSE_INLINE_LAMBDA { tiles.template MultiplyInTurns<2>(); });
    } else if (rows < 10) {
      MultiplyEvenly<Chunk, 3, kHalfStep>(product, (rows + 2) / 3);
    } else if (rows < 19) {
      MultiplyInTiles<Chunk, 6, kHalfStep / 2>(product);
    } else {
      MultiplyInTiles<Chunk, 6, kHalfStep / 4>(product);
    }
    return true;
  }
  return false;
}

}  // namespace
}  // namespace glufuse
