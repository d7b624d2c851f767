// Rows times a weight panel in float32.
#pragma once

#include "kernels/panels.h"

namespace glufuse {
namespace {

constexpr size_t kTileSums = kTileRows * kTileVectors;

// Few rows take the panel's whole width in one pass, so its weights are read in order.
constexpr size_t VectorsFor(size_t rows) {
  return rows * kPanelVectors <= kTileSums ? kPanelVectors : kTileVectors;
}

// Independent sums keep one row's FMAs from waiting on each other, and lose less to rounding.
constexpr size_t kLoneRowChains = kTileSums >= 4 * kPanelVectors ? 4 : 2;

struct Tile {
  const FloatChunk* rows;
  size_t depth;
  float* sums;
  bool accumulate;
  float* decoded;
};

// The microkernel. With Keep it also saves the weights that it decodes, for the tiles after it.
template <size_t Rows, size_t Chains, bool Keep, size_t FetchBytes, class Chunk>
__attribute__((noinline)) void MultiplyTile(const Chunk& chunk, const Tile tile,
                                            Lookahead& shared_lookahead) {
  constexpr size_t kVectors = VectorsFor(Rows);
  // A chunk that is only a pointer is copied, so that the pointer stays in a register.
  const std::conditional_t<sizeof(Chunk) == sizeof(void*), Chunk, const Chunk&> weights = chunk;
  Lookahead lookahead = shared_lookahead;
  for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
    Floats sums[Rows * Chains][kVectors] = {};
    uintptr_t next_rows = reinterpret_cast<uintptr_t>(tile.rows + Rows);
    for (size_t k = 0; k < tile.depth; k += kDepthStep) {
      lookahead.Step<FetchBytes>();
      if constexpr (2 * Rows > kTileRows) {
        GLUFUSE_UNROLL
        for (size_t line = 0; line < kTileRows / 2; ++line, next_rows += kCacheLine) {
          Prefetch<1>(next_rows);
        }
      }
      GLUFUSE_UNROLL
      for (size_t j = 0; j < kDepthStep; ++j) {
        Floats w[kVectors];
        GLUFUSE_UNROLL
        for (size_t v = 0; v < kVectors; ++v) {
          const size_t column = first + v * kLanes;
          w[v] = weights.At(k, j, column);
          if constexpr (Keep) Store(w[v], tile.decoded + (k + j) * kPanelColumns + column);
        }
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row) {
          const Floats x = Splat(tile.rows[row].values[k + j]);
          auto& chain = sums[row * Chains + j % Chains];
          GLUFUSE_UNROLL
          for (size_t v = 0; v < kVectors; ++v) chain[v] = Fma(x, w[v], chain[v]);
        }
      }
    }
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      GLUFUSE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        float* total = tile.sums + row * kPanelColumns + first + v * kLanes;
        Floats sum = sums[row * Chains][v];
        GLUFUSE_UNROLL
        for (size_t chain = 1; chain < Chains; ++chain) sum += sums[row * Chains + chain][v];
        Store(tile.accumulate ? sum + Load<Floats>(total) : sum, total);
      }
    }
  }
  shared_lookahead = lookahead;
}

using Decoded = DenseChunk<Float32>;

template <size_t FetchBytes, class Chunk>
void MultiplyRows(const Chunk& chunk, Tile tile, size_t rows, Lookahead& lookahead) {
  // Among many tiles, each has little to prefetch.
  if constexpr (std::is_same_v<Chunk, Decoded> && FetchBytes > 2 * kCacheLine) {
    if (lookahead.stride() <= 2 * kCacheLine) {
      return MultiplyRows<2 * kCacheLine>(chunk, tile, rows, lookahead);
    }
  }
  while (rows > 0) {
    // Two middling tiles keep the FMA units busier than a full one and a sliver.
    const size_t count = rows <= kTileRows ? rows : Least(kTileRows, (rows + 1) / 2);
    WithCount<kTileRows>(count, [&](auto constant) {
      MultiplyTile<decltype(constant)::value, 1, false, FetchBytes>(chunk, tile, lookahead);
    });
    tile.rows += count;
    tile.sums += count * kPanelColumns;
    rows -= count;
  }
}

template <class Chunk>
void MultiplyAs(const Product& product) {
  constexpr size_t kFetch = Chunk::kStepBytes;
  const size_t rows = product.row_count;
  const size_t tiles = (rows + kTileRows - 1) / kTileRows;
  const bool keep = product.decoded && rows >= 2 * kTileRows;
  Lookahead lookahead(product, kFetch, tiles * kPanelVectors / VectorsFor(rows));
  for (size_t done = 0; done < product.depth; done += kChunkDepth) {
    Tile tile{
        static_cast<const FloatChunk*>(product.rows) + done / kChunkDepth * product.chunk_stride,
        Least(kChunkDepth, product.depth - done), product.sums, product.accumulate || done > 0,
        product.decoded};
    const Chunk chunk(product.panel, product.begin + done, tile.depth);
    if (product.lone_row) {
      MultiplyTile<1, kLoneRowChains, false, kFetch>(chunk, tile, lookahead);
    } else if (keep && !std::is_same_v<Chunk, Decoded>) {
      MultiplyTile<kTileRows, 1, true, kFetch>(chunk, tile, lookahead);
      tile.rows += kTileRows;
      tile.sums += kTileRows * kPanelColumns;
      MultiplyRows<kFetch>(Decoded(product.decoded), tile, rows - kTileRows, lookahead);
    } else {
      MultiplyRows<kFetch>(chunk, tile, rows, lookahead);
    }
  }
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
