// Rows times a weight panel in float32.
#pragma once

#include "kernels/gemm/panels.h"

namespace glufuse {
namespace {

using Decoded = DenseChunk<Float32>;

constexpr size_t kTileSums = kTileRows * kTileVectors;

// Few rows take the panel's whole width in one pass, so its weights are read in order.
constexpr size_t kWholeWidthRows = kTileSums / kPanelVectors;
constexpr size_t VectorsFor(size_t rows) {
  return rows <= kWholeWidthRows ? kPanelVectors : kTileVectors;
}

constexpr size_t PassesFor(size_t rows) {
  return (rows + kTileRows - 1) / kTileRows * kPanelVectors / VectorsFor(rows);
}

// Independent sums keep one row's FMAs from waiting on each other, and lose less to rounding.
constexpr size_t kLoneRowChains = kTileSums >= 4 * kPanelVectors ? 4 : 2;

// A tile's rows at one depth. In a tall tile three share a pointer, or x86 runs out of registers.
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

  // kDepthStep values are half a cache line, so each step fetches for half of the next tile.
  GLUFUSE_INLINE uintptr_t NextTile(size_t k) const {
    const size_t row = Rows + k / kDepthStep % 2 * kFetchedRows;
    return reinterpret_cast<uintptr_t>(pointers_[0]) + row * stride_;
  }
  static constexpr size_t kFetchedRows = kIsTall ? kTileRows / 2 : 0;

 private:
  static constexpr size_t kShare = kIsTall ? 3 : 1, kPointers = (Rows + kShare - 1) / kShare;

  const char* pointers_[kPointers];
  size_t stride_;
};

// Leaves a row's sums in its first chain, in the order of the columns.
template <size_t Chains, bool Paired, size_t Vectors>
GLUFUSE_INLINE void Gather(Floats (*chains)[Vectors]) {
  Floats* sums = chains[0];
  GLUFUSE_UNROLL
  for (size_t chain = 1; chain < Chains; ++chain) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[v] += chains[chain][v];
  }
  GLUFUSE_UNROLL
  for (size_t v = 0; v < (Paired ? Vectors : 0); v += 2) {
    const Floats even = sums[v], odd = sums[v + 1];
    sums[v] = Shuffle<InTurn<0>>(even, odd);
    sums[v + 1] = Shuffle<InTurn<1>>(even, odd);
  }
}

// Calls step(sum, row, column) on each vector of a tile.
template <size_t Rows, size_t Chains, size_t Vectors, class Step>
GLUFUSE_INLINE void ForEachSum(Floats (&sums)[Rows * Chains][Vectors], Step step) {
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) step(sums[row * Chains][v], row, v * kLanes);
  }
}

// Ends a chunk: add(sum, earlier, row) joins each sum to the earlier chunks', and the result is
// stored. The tile starts at `top` and `left`.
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
  if (!product.destination.out || done + kChunkDepth < product.depth) {
    return ForEachSum<Rows, Chains>(
        sums, [=](Floats& sum, size_t row, size_t column)
                  GLUFUSE_INLINE_LAMBDA { Store(sum, totals + row * kPanelColumns + column); });
  }
  const Destination to = product.destination;
  const size_t start = top * to.stride + left;
  ForEachSum<Rows, Chains>(sums, [&](Floats& sum, size_t, size_t column) GLUFUSE_INLINE_LAMBDA {
    sum = Fma(sum, Splat(to.affine.scale), Load<Floats>(to.affine.bias + left + column));
  });
  if (to.residual) {
    ForEachSum<Rows, Chains>(sums,
                             [&](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
                               sum += Load<Floats>(to.residual + start + row * to.stride + column);
                             });
  }
  ForEachSum<Rows, Chains>(sums, [&](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
    Store(sum, to.out + start + row * to.stride + column);
  });
}

// The lines arrive while the tile multiplies.
GLUFUSE_INLINE void Claim(const Destination& to, size_t first_row, size_t rows) {
  for (size_t row = first_row; to.out && row < first_row + rows; ++row) {
    for (size_t column = 0; column < kPanelColumns; column += kCacheLine / sizeof(float)) {
      __builtin_prefetch(to.out + row * to.stride + column, 1);
      if (to.residual) __builtin_prefetch(to.residual + row * to.stride + column, 0, 2);
    }
  }
}

// The microkernel, for the product's rows from `first_row` on. With Keep it also saves the weights
// that it decodes, for the tiles after it.
template <class Chunk, size_t Rows, size_t Chains, bool Keep, size_t FetchBytes,
          size_t Vectors = VectorsFor(Rows)>
__attribute__((noinline)) void MultiplyTile(const Product& product, size_t first_row,
                                            Lookahead& shared_lookahead) {
  Lookahead lookahead = shared_lookahead;
  const size_t stride = product.row_stride;
  const size_t columns = Vectors < kPanelVectors ? product.columns : kPanelColumns;
  float* const decoded = product.decoded;
  if constexpr (2 * Rows > kTileRows) Claim(product.destination, first_row, Rows);
  for (size_t done = 0; done < product.depth; done += kChunkDepth) {
    const size_t depth = Least(kChunkDepth, product.depth - done);
    const Chunk weights(product.panel, product.begin + done, depth);
    for (size_t first = 0; first < columns; first += Vectors * kLanes) {
      static_assert(Vectors % 2 == 0 || !std::is_same_v<Chunk, PairedChunk>);
      Floats sums[Rows * Chains][Vectors] = {};
      RowCursor<Rows> rows(static_cast<const char*>(RowsAt(product, done)) + first_row * stride,
                           stride);
      for (size_t k = 0; k < depth; k += kDepthStep) {
        uintptr_t next_row = rows.NextTile(k);
        GLUFUSE_UNROLL
        for (size_t j = 0; j < kDepthStep; ++j) {
          lookahead.StepPart<FetchBytes>(j);
          if constexpr (std::is_same_v<Chunk, Decoded>) {
            FetchDownThePass<Rows, Vectors>(weights.AddressOf(k + j, first));
          }
          if (j < rows.kFetchedRows) {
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
        Gather<Chains, std::is_same_v<Chunk, PairedChunk>>(sums + row * Chains);
      EndChunk<Rows, Chains>(sums, product, done, first_row, first,
                             [](Floats sum, Floats earlier, size_t)
                                 GLUFUSE_INLINE_LAMBDA { return sum + earlier; });
    }
  }
  shared_lookahead = lookahead;
  const auto [call, context] = product.completion;
  if (call) call(context, first_row, Rows);
}

// What a tile prefetches in each step, in whole cache lines.
template <class Chunk>
constexpr size_t FetchBytesFor(size_t rows, size_t usual) {
  if (std::is_same_v<Chunk, Decoded>) {
    // Read in order, with so little arithmetic between, float32 weights run ahead by themselves.
    return rows <= 4 && VectorsFor(rows) == kPanelVectors ? 0 : usual;
  }
  const size_t share = usual / PassesFor(rows);
  return (share + kCacheLine - 1) / kCacheLine * kCacheLine;
}

// Calls body(height, row) on tiles that cover the product's rows from `row` on.
template <bool EveryHeight, class Body>
GLUFUSE_INLINE void ForEachTile(const Product& product, size_t row, Body body) {
  while (row < product.row_count) {
    // Two middling tiles keep the FMA units busier than a full one and a sliver.
    const size_t rows = product.row_count - row;
    size_t count = rows <= kTileRows ? rows : Least(kTileRows, (rows + 1) / 2);
    // It is better still if the first takes the whole width.
    if (kWholeWidthRows < count && kTileRows < rows && rows < kWholeWidthRows + kTileRows) {
      count = kWholeWidthRows;
    }
    row += WithHeight<kTileRows, EveryHeight>(count, [&](auto height) { body(height, row); });
  }
}

template <class Chunk, size_t FetchBytes>
void MultiplyRows(const Product& product, size_t first_row, Lookahead& lookahead) {
  // Among many tiles, each has little to prefetch.
  if constexpr (std::is_same_v<Chunk, Decoded> && FetchBytes > 2 * kCacheLine) {
    if (lookahead.stride() <= FetchBytes / 2) {
      return MultiplyRows<Chunk, FetchBytes / 2>(product, first_row, lookahead);
    }
  }
  // Codes of 8 bits or fewer are mostly multiplied as integers.
  constexpr bool kIsCommon = Chunk::kStepBytes > kDepthStep * kPanelColumns;
  ForEachTile<kIsCommon>(product, first_row, [&](auto height, size_t row) {
    constexpr size_t kRows = decltype(height)::value;
    constexpr size_t kFetch = FetchBytesFor<Chunk>(kRows, FetchBytes);
    // Narrower vectors skip a panel's empty half by taking one pass less.
    if constexpr (std::is_same_v<Chunk, Decoded> && kPanelVectors == 2 && kRows == kTileRows) {
      if (product.columns <= kLanes)
        return MultiplyTile<Chunk, kRows, 1, false, kFetch, 1>(product, row, lookahead);
    }
    MultiplyTile<Chunk, kRows, 1, false, kFetch>(product, row, lookahead);
  });
}

}  // namespace
}  // namespace glufuse
