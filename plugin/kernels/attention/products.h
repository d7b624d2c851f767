// Helpers for both products of attention, Q K^T and P V. Both read the keys or values in place.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr size_t kSums = kTileRows * kTileVectors;
// Each register tile leaves one register free. Without it, GCC spills the sums of an unrolled loop.
constexpr size_t kQueryVectors = kSums >= 24 ? 3 : 2;
constexpr size_t kValueVectors = kSums >= 20 ? 4 : 2, kValueTileRows = kSums / kValueVectors;
constexpr size_t kUnrolled = 4;
static_assert(kAttentionStep % kLanes == 0);

// Up to this many queries are laid out as rows. With more, summing the SIMD lanes of each product
// costs more than leaving some lanes empty.
constexpr size_t kMaxFewRows = Min(8, kLanes * 3 / 4);

GLUFUSE_INLINE void PrefetchRow(const PrefetchRange& ahead, size_t row) {
  for (size_t byte = 0; byte < ahead.bytes; byte += kCacheLine) {
    Prefetch<2>(ahead.address + row * ahead.stride + byte);
  }
}

// Calls step(index) for each index, unrolled by `Unrolled`.
template <size_t Unrolled, class Step>
GLUFUSE_INLINE void Repeat(size_t count, Step step) {
  size_t index = 0;
  for (; index + Unrolled <= count; index += Unrolled) {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < Unrolled; ++i) step(index + i);
  }
  for (; index < count; ++index) step(index);
}

// Returns the size of the next tile, at most `max`. The last two share the rest equally, because
// two medium tiles are faster than a full one and a very small one.
constexpr size_t NextTileSize(size_t left, size_t max) {
  return left <= max ? left : Min(max, (left + 1) / 2);
}

// How many keys, or columns of the values, a register tile broadcasts. Each key needs a pointer
// register, which limits them to 8.
constexpr size_t ScalarsFor(size_t query_vectors) { return Min(8, kSums / query_vectors); }

// Calls body(first row, vectors) on register tiles that cover the queries, where each SIMD lane
// holds one query.
template <class Body>
GLUFUSE_INLINE void ForEachQueryTile(size_t rows, Body body) {
  for (size_t top = 0; top < rows;) {
    const size_t vectors = NextTileSize((rows - top + kLanes - 1) / kLanes, kQueryVectors);
    top +=
        kLanes * WithConstant<kQueryVectors, true>(vectors, [&](auto count) { body(top, count); });
  }
}

}  // namespace
}  // namespace glufuse
