// The float32 product and the column reader for each format of weights.
#pragma once

#include "kernels/gemm/by_chunks.h"

namespace glufuse {
namespace {

template <class Chunk>
void MultiplyAs(const Product& product) {
  using Direct =
      std::conditional_t<std::is_same_v<Chunk, DenseChunk<Bfloat16>>, PairedChunk, Chunk>;
  if (MultiplyByChunks<Direct>(product)) return;
  constexpr size_t kPrefetch = Chunk::kStepBytes;
  const size_t rows = product.row_count;
  WeightPrefetcher prefetcher(product, kPrefetch, PassesFor(rows));
  if (product.streams) prefetcher.Lead(kChunkK / kKStep * kPrefetch, PassesFor(rows));
  if (product.single_row) {
    return MultiplyTile<Direct, 1, kSingleRowChains, false, PrefetchBytesFor<Chunk>(1, kPrefetch)>(
        product, 0, prefetcher);
  }
  if (std::is_same_v<Chunk, Decoded> || !product.decoded || rows < 2 * kTileRows) {
    return MultiplyRows<Direct, kPrefetch>(product, 0, prefetcher);
  }
  MultiplyTile<Chunk, kTileRows, 1, true, PrefetchBytesFor<Chunk>(kTileRows, kPrefetch)>(
      product, 0, prefetcher);
  Product rest = product;
  rest.panel.weights = product.decoded;
  rest.k_begin = 0;
  MultiplyRows<Decoded, kPrefetch>(rest, kTileRows, prefetcher);
}

template <class Chunk>
void ReadColumn(const Panel& panel, size_t column, size_t K, float* out) {
  for (size_t done = 0; done < K; done += kChunkK) {
    const size_t count = Min(kChunkK, K - done);
    const Chunk chunk(panel, done, count);
    for (size_t k = 0; k < count; ++k) {
      const size_t j = k % kKStep, lane = column % kLanes;
      out[done + k] = chunk.At(k - j, j, column - lane)[lane];
    }
  }
}

template <class Chunk>
constexpr Decoder kDecoder = {MultiplyAs<Chunk>, ReadColumn<Chunk>};

constexpr Decoder kDenseDecoder = {
    [](const Product& product) {
      WithFormat(product.panel.type,
                 [&](auto format) { MultiplyAs<DenseChunk<decltype(format)>>(product); });
    },
    [](const Panel& panel, size_t column, size_t K, float* out) {
      WithFormat(panel.type, [&](auto format) {
        ReadColumn<DenseChunk<decltype(format)>>(panel, column, K, out);
      });
    },
};

}  // namespace
}  // namespace glufuse
