// The kernels of normalizations, as a table for each instruction set.
#pragma once

#include "kernels/activations.h"

namespace glufuse {

// out = x / sqrt(mean(x^2) + epsilon) * weights, for each of some adjacent rows.
struct RmsRows {
  const float* x;
  const float* weights;
  float epsilon;
  float* out;
  size_t rows, size;
};

struct NormKernels {
  void (*rms)(const RmsRows&);
  // Also multiplies by the activation of `gates`, which lie like x.
  void (*gated_rms)(const RmsRows&, const Activation&, const float* gates);
};

}  // namespace glufuse
