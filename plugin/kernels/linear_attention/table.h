// The one kernel of linear attention, as a table for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

// A small float32 matrix whose rows lie `stride` values apart.
template <class Value>
struct Strided {
  Value* data;
  size_t stride;
};

// out = factor * addend + a b. Neither operand is constant, so neither is packed. `out` may be the
// addend. If it has only one row, it may also be a row of b.
struct SmallProduct {
  Strided<float> out;
  Strided<const float> a, b;
  size_t M, N, K;
  Strided<const float> addend = {};  // It may have no data.
  float factor = 1;
  // How many bytes after each row of the addend lies a row that is to be prefetched.
  size_t ahead = 0;
};

struct LinearAttentionKernels {
  void (*multiply)(const SmallProduct&);
};

}  // namespace glufuse
