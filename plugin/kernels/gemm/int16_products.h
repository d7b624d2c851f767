// 16-bit rows times a 16-bit panel. Each chunk of a row or of a column is scaled to a Euclidean
// norm below 2^15.5, so by Cauchy-Schwarz no sum of their products can leave int32.
#pragma once

#include "kernels/gemm/float_products.h"

namespace glufuse {
namespace {

// A row's scale is stored multiplied by this, which keeps the scale of a tiny row from
// underflowing.
constexpr float kRowScaleBoost = 0x1p11f;
constexpr size_t kChunkVectors = kChunkK / kLanes;

template <bool IsWhole>
GLUFUSE_INLINE void RoundRow(FloatChunk* chunk, size_t vectors) {
  const size_t count = IsWhole ? kChunkVectors : vectors;
  Floats x[kChunkVectors];
  Ints largest = {};
  for (size_t v = 0; v < count; ++v) {
    x[v] = Load<Floats>(chunk->values + v * kLanes);
    largest = kMaxBits(largest, (Ints)Abs(x[v]));
  }
  largest = Reduce(largest, kMaxBits);
  // A power of two brings the values near 1, so that their squares neither overflow nor vanish.
  const Floats power =
      AtMost(AtLeast((Floats)(largest & 0x7f800000), Splat(0x1p-126f)), Splat(0x1p126f));
  const Floats inverse = (Floats)((254 << 23) - (Ints)power);
  Floats squares[2] = {};
  for (size_t v = 0; v < count; ++v) {
    x[v] *= inverse;
    squares[v % 2] = Fma(x[v], x[v], squares[v % 2]);
  }
  const float norm = __builtin_sqrtf(Reduce(squares[0] + squares[1], kPlus)[0]);
  const Floats range = (Floats)largest * inverse;
  // The lower limit avoids dividing by zero for a row of zeros.
  const Floats step = AtLeast(Max(Splat(norm * (1 / kInt16MaxNorm)), range * (1 / kInt16MaxValue)),
                              Splat(0x1p-40f));
  const Floats factor = 1 / step;
  char* out = reinterpret_cast<char*>(chunk);
  for (size_t v = 0; v < count; ++v) {
    Store16((Words)Fma(x[v], factor, Splat(kRounder)) & 0xffff, out + v * kLanes * sizeof(int16_t));
  }
  // An infinite input makes the scale NaN. Its sums could otherwise have either sign, and an
  // activation could hide them.
  const Floats scale = step * kRowScaleBoost * power + (range - range);
  Store(scale[0], out + offsetof(Int16Chunk, scale));
}

void RoundRows(FloatChunk* chunks, size_t rows, size_t count, const float*) {
  const size_t vectors = (count + kGroupSize - 1) / kGroupSize * kGroupSize / kLanes;
  for (size_t row = 0; row < rows; ++row) {
    if (vectors == kChunkVectors) {
      RoundRow<true>(chunks + row, vectors);
    } else {
      RoundRow<false>(chunks + row, vectors);
    }
  }
}

// One step takes kKStep pairs of weights from each column.
constexpr size_t kPairStepBytes = kKStep * kPanelColumns * sizeof(int32_t);
constexpr size_t kRowBytes = sizeof(FloatChunk);

// Prefetches one cache line in each part of a step: either values of a tall tile's next chunk, or
// the scales of its current one.
GLUFUSE_INLINE void PrefetchRows(uintptr_t own, uintptr_t next, size_t step, size_t part) {
  constexpr size_t kHalf = kMaxTileRows / 2, kOthers = kKStep - kHalf;
  if (part < kHalf)
    return Prefetch<1>(next + (step % 2 * kHalf + part) * kRowBytes + step / 2 * kCacheLine);
  Prefetch<1>(own + (step * kOthers + part - kHalf) * kRowBytes + offsetof(Int16Chunk, scale));
}

// The microkernel, for the product's rows from `first_row` on.
template <size_t Rows, size_t PrefetchBytes>
__attribute__((noinline)) void PairTile(const Product& product, size_t first_row,
                                        WeightPrefetcher& shared_prefetcher) {
  constexpr size_t kVectors = VectorsFor(Rows);
  WeightPrefetcher prefetcher = shared_prefetcher;
  if constexpr (2 * Rows > kTileRows) PrefetchDestination(product.destination, first_row, Rows);
  for (size_t done = 0; done < product.k_count; done += kChunkK) {
    const size_t begin = product.k_begin + done, pairs = Min(kChunkK, product.k_count - done) / 2;
    const auto* weights =
        static_cast<const int32_t*>(product.panel.weights) + begin / 2 * kPanelColumns;
    const auto* scales =
        static_cast<const float*>(product.panel.scales) + begin / kChunkK * kPanelColumns;
    const char* rows = static_cast<const char*>(RowsAt(product, done)) + first_row * kRowBytes;
    for (size_t line = 0; line < kPanelColumns * sizeof(float); line += kCacheLine) {
      Prefetch<1>(reinterpret_cast<uintptr_t>(scales) + line);
    }
    const uintptr_t own = reinterpret_cast<uintptr_t>(rows);
    const bool is_last = done + kChunkK >= product.k_count;
    const uintptr_t next =
        is_last ? reinterpret_cast<uintptr_t>(product.rows) + (first_row + Rows) * kRowBytes
                : own + product.chunk_stride;
    for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
      Ints sums[Rows][kVectors] = {};
      for (size_t k = 0; k < pairs; k += kKStep) {
        GLUFUSE_UNROLL
        for (size_t j = 0; j < kKStep; ++j) {
          prefetcher.StepPart<PrefetchBytes>(j);
          PrefetchAlongK<Rows, kVectors>(weights + (k + j) * kPanelColumns + first);
          if constexpr (Rows > kKStep) PrefetchRows(own, next, k / kKStep, j);
          Ints w[kVectors];
          GLUFUSE_UNROLL
          for (size_t v = 0; v < kVectors; ++v) {
            w[v] = InRegister(
                ArrangePairs(Load<Ints>(weights + (k + j) * kPanelColumns + first + v * kLanes)));
          }
          GLUFUSE_UNROLL
          for (size_t row = 0; row < Rows; ++row) {
            const Ints x =
                Ints{} + Load<int32_t>(rows + row * kRowBytes + (k + j) * sizeof(int32_t));
            GLUFUSE_UNROLL
            for (size_t v = 0; v < kVectors; ++v) sums[row][v] = DotPairs(sums[row][v], w[v], x);
          }
        }
      }
      // The two scales are applied one after the other, because their product could overflow or
      // underflow.
      Floats scaled[Rows][kVectors];
      ForEachSum<Rows, 1>(scaled,
                          [&](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
                            sum = ToFloats(sums[row][column / kLanes]) *
                                  (Load<Floats>(scales + first + column) * (1 / kRowScaleBoost));
                          });
      EndChunk<Rows, 1>(
          scaled, product, done, first_row, first,
          [=](Floats sum, Floats earlier, size_t row) GLUFUSE_INLINE_LAMBDA {
            return Fma(sum,
                       Splat(Load<float>(rows + row * kRowBytes + offsetof(Int16Chunk, scale))),
                       earlier);
          });
    }
  }
  shared_prefetcher = prefetcher;
  const auto [call, context] = product.on_tile_done;
  if (call) call(context, first_row, Rows);
}

template <size_t PrefetchBytes = kPairStepBytes>
void MultiplyPairs(const Product& product) {
  WeightPrefetcher prefetcher(product, kPairStepBytes, PassesFor(product.row_count));
  if (product.streams)
    prefetcher.Lead(kChunkK * kPanelColumns * sizeof(int16_t), PassesFor(product.row_count));
  // With many tiles each has little to prefetch, so a version with fewer prefetch instructions is
  // used.
  if constexpr (PrefetchBytes > 2 * kCacheLine) {
    if (prefetcher.stride() <= PrefetchBytes / 2) return MultiplyPairs<PrefetchBytes / 2>(product);
  }
  ForEachTile<true>(product, 0, [&](auto height, size_t row) {
    PairTile<decltype(height)::value, PrefetchBytes>(product, row, prefetcher);
  });
}

void ReadPairedColumn(const Panel& panel, size_t column, size_t K, float* out) {
  const auto* pairs = static_cast<const int16_t*>(panel.weights) + 2 * column;
  const auto* scales = static_cast<const float*>(panel.scales) + column;
  for (size_t k = 0; k < K; ++k) {
    out[k] = pairs[k / 2 * 2 * kPanelColumns + k % 2] * scales[k / kChunkK * kPanelColumns];
  }
}

}  // namespace
}  // namespace glufuse
