// Rows times a weight panel in float32.
#pragma once

#include "kernels/gemm/destination.h"
#include "kernels/gemm/panels.h"

namespace glufuse {
namespace {

using Decoded = DenseChunk<Float32>;

constexpr size_t kTileSums = kTileRows * kTileVectors;

// Up to this many rows take the panel's whole width in one pass, so that its weights are read in
// order.
constexpr size_t kWholeWidthRows = kTileSums / kPanelVectors;
constexpr size_t VectorsFor(size_t rows) {
  return rows <= kWholeWidthRows ? kPanelVectors : kTileVectors;
}

constexpr size_t PassesFor(size_t rows) {
  return (rows + kTileRows - 1) / kTileRows * kPanelVectors / VectorsFor(rows);
}

// A single row is summed in several independent chains, so that its FMAs do not wait for each
// other. That also loses less to rounding.
constexpr size_t kSingleRowChains = kTileSums >= 4 * kPanelVectors ? 4 : 2;

// Points at a tile's rows at one k. In a tall tile three rows share a pointer, because x86 would
// run out of registers.
template <size_t Rows>
class RowCursor {
  // A shorter tile has too few FMAs to hide any further instructions.
  static constexpr bool kIsTall = Rows > 6;

 public:
  GLUFUSE_INLINE RowCursor(const char* first, size_t stride) : stride_(stride) {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < kPointers; ++i) pointers_[i] = first + i * kShare * stride_;
  }

  GLUFUSE_INLINE float At(size_t row) const {
    return Load<float>(pointers_[row / kShare] + row % kShare * stride_);
  }

  GLUFUSE_INLINE void Step() {
    GLUFUSE_UNROLL
    for (const char*& pointer : pointers_) {
      pointer += sizeof(float);
      if constexpr (kIsTall) Pin(pointer);
    }
  }

  // kKStep floats are half a cache line, so each step prefetches for half of the next tile's rows.
  GLUFUSE_INLINE uintptr_t NextTile(size_t k) const {
    const size_t row = Rows + k / kKStep % 2 * kPrefetchedRows;
    return reinterpret_cast<uintptr_t>(pointers_[0]) + row * stride_;
  }
  static constexpr size_t kPrefetchedRows = kIsTall ? kTileRows / 2 : 0;

 private:
  static constexpr size_t kShare = kIsTall ? 3 : 1, kPointers = (Rows + kShare - 1) / kShare;

  const char* pointers_[kPointers];
  size_t stride_;
};

// Adds up a row's chains, and leaves the sums in the first chain in the order of the columns.
template <size_t Chains, bool Paired, size_t Vectors>
GLUFUSE_INLINE void SumChains(Floats (*chains)[Vectors]) {
  Floats* sums = chains[0];
  GLUFUSE_UNROLL
  for (size_t chain = 1; chain < Chains; ++chain) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[v] += chains[chain][v];
  }
  GLUFUSE_UNROLL
  for (size_t v = 0; v < (Paired ? Vectors : 0); v += 2) {
    const Floats even = sums[v], odd = sums[v + 1];
    sums[v] = Shuffle<Interleave<0>>(even, odd);
    sums[v + 1] = Shuffle<Interleave<1>>(even, odd);
  }
}

// Ends a chunk. add(sum, earlier, row) combines each sum with that of the earlier chunks, and the
// result is stored. The tile starts at row `top` and column `left`.
template <size_t Rows, size_t Chains, size_t Vectors, class Add>
GLUFUSE_INLINE void EndChunk(Floats (&sums)[Rows * Chains][Vectors], const Product& product,
                             size_t done, size_t top, size_t left, Add add) {
  float* totals = product.sums + top * kPanelColumns + left;
  if (product.accumulate || done > 0) {
    ForEachSum<Rows, Chains>(
        sums, [=](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
          sum = add(sum, Load<Floats>(totals + row * kPanelColumns + column), row);
        });
  } else {
    // Adding minus zero changes nothing, so it compiles to nothing.
    ForEachSum<Rows, Chains>(sums, [=](Floats& sum, size_t row, size_t) GLUFUSE_INLINE_LAMBDA {
      sum = add(sum, Splat(-0.0f), row);
    });
  }
  if (!product.destination.out || done + kChunkK < product.k_count) {
    return ForEachSum<Rows, Chains>(
        sums, [=](Floats& sum, size_t row, size_t column)
                  GLUFUSE_INLINE_LAMBDA { Store(sum, totals + row * kPanelColumns + column); });
  }
  StoreResults<Rows, Chains>(sums, product.destination, top, left);
}

// Prefetches the output and the residual, so that their cache lines arrive while the tile
// multiplies.
GLUFUSE_INLINE void PrefetchDestination(const Destination& to, size_t first_row, size_t rows) {
  for (size_t row = first_row; to.out && row < first_row + rows; ++row) {
    for (size_t column = 0; column < kPanelColumns; column += kCacheLine / sizeof(float)) {
      __builtin_prefetch(to.out + row * to.stride + column, 1);
      if (to.residual) __builtin_prefetch(to.residual + row * to.stride + column, 0, 2);
    }
  }
}

// The microkernel, for the product's rows from `first_row` on. With Keep it also saves the weights
// that it decodes, for the tiles after it.
template <class Chunk, size_t Rows, size_t Chains, bool Keep, size_t PrefetchBytes,
          size_t Vectors = VectorsFor(Rows)>
__attribute__((noinline)) void MultiplyTile(const Product& product, size_t first_row,
                                            WeightPrefetcher& shared_prefetcher) {
  WeightPrefetcher prefetcher = shared_prefetcher;
  const size_t stride = product.row_stride;
  const size_t columns = Vectors < kPanelVectors ? product.columns : kPanelColumns;
  float* const decoded = product.decoded;
  if constexpr (2 * Rows > kTileRows) PrefetchDestination(product.destination, first_row, Rows);
  for (size_t done = 0; done < product.k_count; done += kChunkK) {
    const size_t k_count = Min(kChunkK, product.k_count - done);
    const Chunk weights(product.panel, product.k_begin + done, k_count);
    for (size_t first = 0; first < columns; first += Vectors * kLanes) {
      static_assert(Vectors % 2 == 0 || !std::is_same_v<Chunk, PairedChunk>);
      Floats sums[Rows * Chains][Vectors] = {};
      RowCursor<Rows> rows(static_cast<const char*>(RowsAt(product, done)) + first_row * stride,
                           stride);
      for (size_t k = 0; k < k_count; k += kKStep) {
        uintptr_t next_row = rows.NextTile(k);
        GLUFUSE_UNROLL
        for (size_t j = 0; j < kKStep; ++j) {
          prefetcher.StepPart<PrefetchBytes>(j);
          if constexpr (std::is_same_v<Chunk, Decoded>) {
            PrefetchAlongK<Rows, Vectors>(weights.AddressOf(k + j, first));
          }
          if (j < rows.kPrefetchedRows) {
            Prefetch<1>(next_row);
            next_row += stride;
          }
          AddOuterProduct<Rows, Vectors>(
              [&](size_t row, size_t v)
                  GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[row * Chains + j % Chains][v]; },
              [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows.At(row); },
              [&](size_t v) GLUFUSE_INLINE_LAMBDA {
                const size_t column = first + v * kLanes;
                if constexpr (std::is_same_v<Chunk, PairedChunk> && Rows == kTileRows) {
                  return weights.template At<true>(k, j, column);
                }
                const Floats w = weights.At(k, j, column);
                if constexpr (Keep) Store(w, decoded + (done + k + j) * kPanelColumns + column);
                return w;
              });
          rows.Step();
        }
      }
      GLUFUSE_UNROLL
      for (size_t row = 0; row < Rows; ++row)
        SumChains<Chains, std::is_same_v<Chunk, PairedChunk>>(sums + row * Chains);
      EndChunk<Rows, Chains>(sums, product, done, first_row, first,
                             [](Floats sum, Floats earlier, size_t)
                                 GLUFUSE_INLINE_LAMBDA { return sum + earlier; });
    }
  }
  shared_prefetcher = prefetcher;
  const auto [call, context] = product.on_tile_done;
  if (call) call(context, first_row, Rows);
}

// Returns how many bytes a tile prefetches in each step, in whole cache lines.
template <class Chunk>
constexpr size_t PrefetchBytesFor(size_t rows, size_t usual) {
  if (std::is_same_v<Chunk, Decoded>) {
    // A short tile reads float32 weights in order and with little arithmetic between, so the
    // hardware prefetches them well enough.
    return rows <= 4 && VectorsFor(rows) == kPanelVectors ? 0 : usual;
  }
  const size_t share = usual / PassesFor(rows);
  return (share + kCacheLine - 1) / kCacheLine * kCacheLine;
}

// Calls body(height, row) on tiles that cover the product's rows from `row` on.
template <bool EverySize, class Body>
GLUFUSE_INLINE void ForEachTile(const Product& product, size_t row, Body body) {
  while (row < product.row_count) {
    // Two medium tiles keep the FMA units busier than a full one and a very small one.
    const size_t rows = product.row_count - row;
    size_t count = rows <= kTileRows ? rows : Min(kTileRows, (rows + 1) / 2);
    // It is better still if the first of the two takes the panel's whole width.
    if (kWholeWidthRows < count && kTileRows < rows && rows < kWholeWidthRows + kTileRows) {
      count = kWholeWidthRows;
    }
    row += WithConstant<kTileRows, EverySize>(count, [&](auto height) { body(height, row); });
  }
}

template <class Chunk, size_t PrefetchBytes>
void MultiplyRows(const Product& product, size_t first_row, WeightPrefetcher& prefetcher) {
  // With many tiles each has little to prefetch, so a version with fewer prefetch instructions is
  // used.
  if constexpr (std::is_same_v<Chunk, Decoded> && PrefetchBytes > 2 * kCacheLine) {
    if (prefetcher.stride() <= PrefetchBytes / 2) {
      return MultiplyRows<Chunk, PrefetchBytes / 2>(product, first_row, prefetcher);
    }
  }
  // Codes of 8 bits or fewer are mostly multiplied as integers, so fewer tile heights are compiled
  // for them here.
  constexpr bool kIsCommon = Chunk::kStepBytes > kKStep * kPanelColumns;
  ForEachTile<kIsCommon>(product, first_row, [&](auto height, size_t row) {
    constexpr size_t kRows = decltype(height)::value;
    constexpr size_t kPrefetch = PrefetchBytesFor<Chunk>(kRows, PrefetchBytes);
    // With 16 SIMD lanes, a half-empty panel needs a tile of its own, which pays if it is tall.
    // Narrower vectors skip the empty half by taking one pass less.
    if constexpr (std::is_same_v<Chunk, Decoded> && kPanelVectors == 2 && 2 * kRows >= kTileRows) {
      if (product.columns <= kLanes)
        return MultiplyTile<Chunk, kRows, 1, false, kPrefetch, 1>(product, row, prefetcher);
    }
    MultiplyTile<Chunk, kRows, 1, false, kPrefetch>(product, row, prefetcher);
  });
}

}  // namespace
}  // namespace glufuse
