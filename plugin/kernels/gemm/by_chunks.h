// Rows times a dense panel, with 16 registers of 8 lanes. There a tall tile takes only half a
// panel's width, and skips cache lines. So all tiles take a chunk while it is in the L1 cache, and
// fetch the next one there. Products are summed in the order of gemm.h.
#pragma once

#include "kernels/gemm/epilogues.h"
#include "kernels/gemm/float_products.h"

namespace glufuse {
namespace {

// What a first chunk's sums are added to. A branch there, mispredicted, costs a few percent.
alignas(kCacheLine) constexpr float kNoSums[kTileRows * kPanelColumns] = {};

// Calls step(sum, place) on each vector of a tile, with its place among a panel's sums.
template <size_t Rows, size_t Vectors, class Step>
GLUFUSE_INLINE void ForEachPlace(Floats (&sums)[Rows][Vectors], Step step) {
  ForEachSum<Rows, 1>(sums, [&](Floats& sum, size_t row, size_t column)
                                GLUFUSE_INLINE_LAMBDA { step(sum, row * kPanelColumns + column); });
}

// The depth for which one of two tiles runs before the other.
constexpr size_t kTurnDepth = 32;

// The tiles of one chunk, from the top down.
template <class Chunk, size_t Vectors, size_t FetchBytes>
class ChunkTiles {
 public:
  GLUFUSE_INLINE ChunkTiles(const Product& product, size_t done, Lookahead& lookahead)
      : depth_(Least(kChunkDepth, product.depth - done)),
        weights_(product.panel, product.begin + done, depth_),
        columns_(product.columns),
        rows_(static_cast<const char*>(RowsAt(product, done))),
        stride_(product.row_stride),
        totals_(product.sums),
        earlier_(product.accumulate || done ? totals_ : kNoSums),
        earlier_stride_(earlier_ == totals_ ? kPanelColumns : 0),
        lookahead_(lookahead) {}

  template <size_t Rows>
  GLUFUSE_INLINE void Multiply(size_t tiles) {
    for (; tiles; --tiles) {
      size_t first = 0;
      do {
        Floats sums[Rows][Vectors] = {};
        AddPass(sums, 0, first, 0, depth_);
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row)
          Gather<1, std::is_same_v<Chunk, PairedChunk>>(sums + row);
        ForEachPlace(sums, [&](Floats sum, size_t place)
                               GLUFUSE_INLINE_LAMBDA { AddToTotals(sum, first + place); });
        first += Vectors * kLanes;
      } while (Vectors < kPanelVectors && first < columns_);
      rows_ += Rows * stride_;
      totals_ += Rows * kPanelColumns;
      earlier_ += Rows * earlier_stride_;
    }
  }

  // Two tiles of the whole width, so short that memory would idle while the second took a chunk.
  template <size_t Rows>
  GLUFUSE_INLINE void MultiplyInTurns() {
    if (depth_ < kChunkDepth) return Multiply<Rows>(2);
    alignas(kCacheLine) float kept[2 * Rows * kPanelColumns];
    Floats sums[Rows][Vectors];
    // Unrolled, GCC moves the sums from register to register.
#pragma GCC unroll 1
    for (size_t turn = 0; turn < 2 * kChunkDepth / kTurnDepth; ++turn) {
      float* own = kept + turn % 2 * Rows * kPanelColumns;
      const float* start = turn < 2 ? kNoSums : own;
      ForEachPlace(sums, [&](Floats& sum, size_t place)
                             GLUFUSE_INLINE_LAMBDA { sum = Load<Floats>(start + place); });
      AddPass(sums, turn % 2 * Rows, 0, turn / 2 * kTurnDepth, kTurnDepth);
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

  // Adds the depths [k, k + depth) to the sums, which start at row `top` and column `first`.
  template <size_t Rows>
  GLUFUSE_INLINE void AddPass(Floats (&sums)[Rows][Vectors], size_t top, size_t first, size_t k,
                              size_t depth) {
    RowCursor<Rows> rows(rows_ + top * stride_ + k * sizeof(float), stride_);
    Chunk weights = weights_;
    weights.Skip(k, first);
    const auto* const end = weights.AddressOf(depth, 0);
    do {
      GLUFUSE_UNROLL
      for (size_t j = 0; j < kDepthStep; ++j) {
        lookahead_.StepPart<FetchBytes, 1>(j);
        AddOuterProduct<Rows, Vectors>(
            [&](size_t row, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[row][v]; },
            [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows.At(row); },
            [&](size_t v) GLUFUSE_INLINE_LAMBDA { return Read(weights, j, v * kLanes); });
        rows.Step();
      }
      weights.Skip(kDepthStep, 0);
    } while (weights.AddressOf(0, 0) != end);
    ForEachPlace(sums, [](Floats& sum, size_t) GLUFUSE_INLINE_LAMBDA { Settle(sum); });
  }

  GLUFUSE_INLINE void AddToTotals(Floats sum, size_t place) {
    Store(sum + Load<Floats>(earlier_ + place), totals_ + place);
  }

  size_t depth_;
  Chunk weights_;
  size_t columns_;
  const char* rows_;
  size_t stride_;
  float* totals_;
  const float* earlier_;
  size_t earlier_stride_;
  Lookahead& lookahead_;
};

// Calls multiply(tiles) on each chunk. It makes `passes`, each over `turn` of the depth at a time.
template <class Chunk, size_t Vectors, size_t FetchBytes, class Multiply>
__attribute__((noinline)) void ForEachChunk(const Product& product, size_t passes, size_t turn,
                                            Multiply multiply) {
  // Any further ahead, a stream's prefetches fight the processor's own.
  constexpr size_t kStreamSlack = 512;
  const auto address_of = [&](size_t k) {
    return reinterpret_cast<uintptr_t>(product.panel.weights) +
           (product.begin + k) / kDepthStep * Chunk::kStepBytes;
  };
  Lookahead lookahead(product, Chunk::kStepBytes, passes);
  lookahead.MoveTo(address_of(0) + kStreamSlack);
  lookahead.Lead(turn / kDepthStep * Chunk::kStepBytes, passes);
  for (size_t done = 0; done < product.depth; done += kChunkDepth) {
    const bool is_last = done + kChunkDepth >= product.depth;
    if (!product.streams)
      lookahead.MoveTo(is_last ? product.next_read : address_of(done + kChunkDepth));
    if (is_last) Claim(product.destination, 0, product.row_count);
    multiply(ChunkTiles<Chunk, Vectors, FetchBytes>(product, done, lookahead));
  }
  if (product.destination.out) Deliver(product.sums, product.row_count, product.destination);
  const auto [call, context] = product.completion;
  if (call) call(context, 0, product.row_count);
}

// In `count` tiles, of `Rows` rows or one fewer.
template <class Chunk, size_t Rows, size_t FetchBytes>
GLUFUSE_INLINE void MultiplyEvenly(const Product& product, size_t count) {
  constexpr size_t kVectors = VectorsFor(Rows);
  const size_t tall = product.row_count - count * (Rows - 1);
  ForEachChunk<Chunk, kVectors, FetchBytes>(product, count * kPanelVectors / kVectors, kChunkDepth,
                                            [=](auto tiles) GLUFUSE_INLINE_LAMBDA {
                                              tiles.template Multiply<Rows>(tall);
                                              tiles.template Multiply<Rows - 1>(count - tall);
                                            });
}

// In as few tiles of at most `Most` rows as will do. There must be two or more.
template <class Chunk, size_t Most, size_t FetchBytes>
GLUFUSE_INLINE void MultiplyInTiles(const Product& product) {
  const size_t count = (product.row_count + Most - 1) / Most;
  if (product.row_count > count * (Most - 1))
    return MultiplyEvenly<Chunk, Most, FetchBytes>(product, count);
  MultiplyEvenly<Chunk, Most - 1, FetchBytes>(product, count);
}

// False, with nothing done, where gemm.h was measured to be as fast.
template <class Chunk>
GLUFUSE_INLINE bool MultiplyByChunks(const Product& product) {
  constexpr bool kApplies = kLanes == 8 && kTileRows == 6;
  constexpr size_t kHalfStep = Chunk::kStepBytes / 2;
  const size_t rows = product.row_count;
  // Results are stored in one burst, which takes a deep product to hide.
  constexpr size_t kLeastDepthForARow = 8;
  if (product.destination.out && product.depth < rows * kLeastDepthForARow) return false;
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
          product, 2, kTurnDepth,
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
