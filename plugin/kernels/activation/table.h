// The elementwise kernels, as a table for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

struct Activation;

// out[i] = act(gate[i]) * value[i]. Interleaved operands are the even and odd elements of one
// array, so `gate` and `value` are then one element apart.
struct GluRun {
  Type type;
  bool interleaved;
  const void* gate;
  const void* value;
  void* out;
  size_t count;
  size_t tile;
  float* scratch;  // 16-bit types need 2 * min(tile, count) floats here.
};

struct ActivationKernels {
  void (*swish)(const Activation&, Type, const void* in, void* out, size_t count, size_t tile);
  void (*glu)(const Activation&, const GluRun&);
};

}  // namespace glufuse
