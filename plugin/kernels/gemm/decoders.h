// Each format of weights, read as float32.
#pragma once

#include "kernels/gemm/by_chunks.h"

namespace glufuse {
namespace {

template <class Chunk>
void MultiplyAs(const Product& product) {
  using Direct =
      std::conditional_t<std::is_same_v<Chunk, DenseChunk<Bfloat16>>, PairedChunk, Chunk>;
  if (MultiplyByChunks<Direct>(product)) return;
  constexpr size_t kFetch = Chunk::kStepBytes;
  const size_t rows = product.row_count;
  Lookahead lookahead(product, kFetch, PassesFor(rows));
  if (product.streams) lookahead.Lead(kChunkDepth / kDepthStep * kFetch, PassesFor(rows));
  if (product.lone_row) {
    return MultiplyTile<Direct, 1, kLoneRowChains, false, FetchBytesFor<Chunk>(1, kFetch)>(
        product, 0, lookahead);
  }
  if (std::is_same_v<Chunk, Decoded> || !product.decoded || rows < 2 * kTileRows) {
    return MultiplyRows<Direct, kFetch>(product, 0, lookahead);
  }
  MultiplyTile<Chunk, kTileRows, 1, true, FetchBytesFor<Chunk>(kTileRows, kFetch)>(product, 0,
                                                                                   lookahead);
  Product rest = product;
  rest.panel.weights = product.decoded;
  rest.begin = 0;
  MultiplyRows<Decoded, kFetch>(rest, kTileRows, lookahead);
}

template <class Chunk>
void ReadColumn(const Panel& panel, size_t column, size_t depth, float* out) {
  for (size_t done = 0; done < depth; done += kChunkDepth) {
    const size_t count = Least(kChunkDepth, depth - done);
    const Chunk chunk(panel, done, count);
    for (size_t k = 0; k < count; ++k) {
      const size_t j = k % kDepthStep, lane = column % kLanes;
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
    [](const Panel& panel, size_t column, size_t depth, float* out) {
      WithFormat(panel.type, [&](auto format) {
        ReadColumn<DenseChunk<decltype(format)>>(panel, column, depth, out);
      });
    },
};

}  // namespace
}  // namespace glufuse
