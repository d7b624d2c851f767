// The epilogue that a float32 microkernel runs on its registers.
#pragma once

#include "kernels/gemm/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// Calls step(sum, row, column) on each vector of a tile.
template <size_t Rows, size_t Chains, size_t Vectors, class Step>
GLUFUSE_INLINE void ForEachSum(Floats (&sums)[Rows * Chains][Vectors], Step step) {
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) step(sums[row * Chains][v], row, v * kLanes);
  }
}

// The tile starts at row `top` and column `left`.
template <size_t Rows, size_t Chains, size_t Vectors>
GLUFUSE_INLINE void StoreResults(Floats (&sums)[Rows * Chains][Vectors], const Destination to,
                                 size_t top, size_t left) {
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
  if (to.rectifies) {
    ForEachSum<Rows, Chains>(sums, [](Floats& sum, size_t, size_t)
                                       GLUFUSE_INLINE_LAMBDA { sum = AtLeast(sum, Floats{}); });
  }
  ForEachSum<Rows, Chains>(sums, [&](Floats& sum, size_t row, size_t column) GLUFUSE_INLINE_LAMBDA {
    Store(sum, to.out + start + row * to.stride + column);
  });
}

}  // namespace
}  // namespace glufuse
