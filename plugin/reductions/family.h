// The scans and sums.
#pragma once

#include "host/registry.h"
#include "kernels/reductions/table.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(ReductionKernels, reductions)

// A scan along rows puts one row in each SIMD lane, and no instruction set has more lanes.
constexpr size_t kRowsPerVector = 16;

OpDefinition CumSumOp();
OpDefinition XorSumOp(Type output);

}  // namespace glufuse
