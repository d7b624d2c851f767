// Transposes a matrix, to move an image's channels.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr size_t kQuadLanes = 4;
typedef float Quad __attribute__((vector_size(4 * kQuadLanes)));

template <size_t Half>
GLUFUSE_INLINE Quad InterleaveQuads(Quad a, Quad b) {
  return Quad{a[2 * Half], b[2 * Half], a[2 * Half + 1], b[2 * Half + 1]};
}

GLUFUSE_INLINE void TransposeQuads(Quad (&square)[kQuadLanes]) {
  GLUFUSE_UNROLL
  for (size_t round = 0; round < 2; ++round) {
    const Quad a = square[0], b = square[1], c = square[2], d = square[3];
    square[0] = InterleaveQuads<0>(a, c);
    square[1] = InterleaveQuads<1>(a, c);
    square[2] = InterleaveQuads<0>(b, d);
    square[3] = InterleaveQuads<1>(b, d);
  }
}

// The last square along each axis overlaps the one before it, so no load or store is partial.
template <class Vector>
void TransposeBySquares(const Transposition t) {
  constexpr size_t kSide = sizeof(Vector) / sizeof(float);
  for (size_t left = 0; left < t.columns; left += kSide) {
    for (size_t top = 0; top < t.rows; top += kSide) {
      const size_t row = Min(top, t.rows - kSide), column = Min(left, t.columns - kSide);
      const float* from = t.from + row * t.from_stride + column;
      float* to = t.to + column * t.to_stride + row;
      Vector square[kSide];
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kSide; ++i, from += t.from_stride) square[i] = Load<Vector>(from);
      if constexpr (kSide == kQuadLanes) {
        TransposeQuads(square);
      } else {
        Transpose(square);
      }
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kSide; ++i, to += t.to_stride) Store(square[i], to);
    }
  }
}

// For a target whose rows compete for the same cache sets. It writes one row at a time.
void TransposeThroughBuffer(const Transposition t) {
  constexpr size_t kRun = 256, kStride = kRun + 2 * kLanes;
  alignas(Floats) float buffer[kLanes * kStride];
  for (size_t left = 0; left < t.columns; left += kLanes) {
    const size_t column = Min(left, t.columns - kLanes);
    for (size_t top = 0, count; top < t.rows; top += count) {
      count = t.rows - top < kRun + kLanes ? t.rows - top : kRun;
      const float* from = t.from + top * t.from_stride + column;
      TransposeBySquares<Floats>({from, t.from_stride, buffer, kStride, count, kLanes});
      for (size_t row = 0; row < kLanes; ++row) {
        float* to = t.to + (column + row) * t.to_stride + top;
        for (size_t i = 0; i < count; i += kLanes) {
          const size_t first = Min(i, count - kLanes);
          Store(Load<Floats>(buffer + row * kStride + first), to + first);
        }
      }
    }
  }
}

// The compiler vectorizes these two loops, since their short side is a constant.
template <size_t Rows>
void InterleaveRows(const float* __restrict from, size_t stride, size_t count,
                    float* __restrict to) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t row = 0; row < Rows; ++row) to[i * Rows + row] = from[row * stride + i];
  }
}

template <size_t Rows>
void DeinterleaveRows(const float* __restrict from, size_t count, float* __restrict to,
                      size_t stride) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t row = 0; row < Rows; ++row) to[row * stride + i] = from[i * Rows + row];
  }
}

void TransposeMatrix(const Transposition& t) {
  const size_t side = Min(t.rows, t.columns);
  const bool collides = kLanes > kQuadLanes && t.to_stride % kCollidingStride == 0;
  if (side >= kLanes && collides) return TransposeThroughBuffer(t);
  if (side >= kLanes) return TransposeBySquares<Floats>(t);
  if (side > kQuadLanes) return TransposeBySquares<Quad>(t);
  WithConstant<kQuadLanes, true>(side, [&](auto constant) {
    constexpr size_t kSide = decltype(constant)::value;
    if (t.rows == kSide) {
      InterleaveRows<kSide>(t.from, t.from_stride, t.columns, t.to);
    } else {
      DeinterleaveRows<kSide>(t.from, t.rows, t.to, t.to_stride);
    }
  });
}

}  // namespace
}  // namespace glufuse
