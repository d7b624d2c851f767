// What the two products of attention share. Both read the keys or values where they lie.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr size_t kSums = kTileRows * kTileVectors;
// Each tile leaves a register free: without one, GCC spills the sums of an unrolled loop.
constexpr size_t kQueryVectors = kSums >= 24 ? 3 : 2;
constexpr size_t kValueVectors = kSums >= 20 ? 4 : 2, kWeighedRows = kSums / kValueVectors;
constexpr size_t kUnrolled = 4;
static_assert(kAttentionStep % kLanes == 0);

// With more, summing the lanes of each product costs more than a vector that is part empty.
constexpr size_t kMostFewRows = Least(8, kLanes * 3 / 4);

GLUFUSE_INLINE void FetchRow(const RowsAhead& ahead, size_t row) {
  for (size_t byte = 0; byte < ahead.bytes; byte += kCacheLine) {
    Prefetch<2>(ahead.address + row * ahead.stride + byte);
  }
}

// Calls step(index) for each index, several in each turn of the loop.
template <size_t Unrolled, class Step>
GLUFUSE_INLINE void Repeat(size_t count, Step step) {
  size_t index = 0;
  for (; index + Unrolled <= count; index += Unrolled) {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < Unrolled; ++i) step(index + i);
  }
  for (; index < count; ++index) step(index);
}

// Equal pieces of at most `most`: two middling tiles are faster than a full one and a sliver.
constexpr size_t NextPiece(size_t left, size_t most) {
  return left <= most ? left : Least(most, (left + 1) / 2);
}

// How many keys, or columns of the values, a register tile broadcasts. Each key takes a pointer.
constexpr size_t ScalarsFor(size_t query_vectors) { return Least(8, kSums / query_vectors); }

// Calls body(first row, vectors) on register tiles that cover many queries, one in each lane.
template <class Body>
GLUFUSE_INLINE void ForEachQueryTile(size_t rows, Body body) {
  for (size_t top = 0; top < rows;) {
    const size_t vectors = NextPiece((rows - top + kLanes - 1) / kLanes, kQueryVectors);
    top += kLanes * WithHeight<kQueryVectors, true>(vectors, [&](auto count) { body(top, count); });
  }
}

}  // namespace
}  // namespace glufuse
