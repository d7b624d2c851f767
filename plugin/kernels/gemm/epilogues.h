// The vector code that turns a panel's sums into results.
#pragma once

#include "kernels/activations.h"
#include "kernels/gemm/table.h"

namespace glufuse {
namespace {

GLUFUSE_INLINE Floats Apply(Affine affine, const float* sums, size_t column) {
  return Fma(Load<Floats>(sums + column), Splat(affine.scale), Load<Floats>(affine.bias + column));
}

void Activate(const Activation& activation, const float* gate, Affine gate_affine,
              const float* value, Affine value_affine, size_t rows, float* out, size_t out_stride) {
  WithGatedActivation(activation, [=](const auto function) {
    for (size_t row = 0; row < rows; ++row) {
      for (size_t column = 0; column < kPanelColumns; column += kLanes) {
        const Floats gates = Apply(gate_affine, gate + row * kPanelColumns, column);
        const Floats result = function(
            gates, value ? Apply(value_affine, value + row * kPanelColumns, column) : Splat(1));
        Store(result, out + row * out_stride + column);
      }
    }
  });
}

// Stores the results for the whole width of a panel, as float32.
GLUFUSE_INLINE void StoreResults(const float* sums, size_t rows, const Destination to) {
  Floats bias[kPanelVectors];
  for (size_t v = 0; v < kPanelVectors; ++v) bias[v] = Load<Floats>(to.affine.bias + v * kLanes);
  for (size_t row = 0, at = 0; row < rows; ++row, at += to.stride, sums += kPanelColumns) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < kPanelVectors; ++v) {
      Floats result = Fma(Load<Floats>(sums + v * kLanes), Splat(to.affine.scale), bias[v]);
      if (to.residual) result += Load<Floats>(to.residual + at + v * kLanes);
      if (to.rectifies) result = AtLeast(result, Floats{});
      Store(result, to.out + at + v * kLanes);
    }
  }
}

void Finish(const float* sums, Affine affine, size_t rows, size_t columns, const float* residual,
            Type type, void* output, size_t out_stride) {
  if (type == Type::kFloat32 && columns == kPanelColumns)
    return StoreResults(sums, rows,
                        {static_cast<float*>(output), residual, out_stride, affine, false});
  WithFormat(type, [=](auto format) {
    using Format = decltype(format);
    for (size_t row = 0; row < rows; ++row) {
      auto* out = static_cast<typename Format::Element*>(output) + row * out_stride;
      ForEachVector(columns, [=](size_t column, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        Floats result = Apply(affine, sums + row * kPanelColumns, column);
        if (residual) result += Read<Float32>(residual + row * out_stride + column, lanes);
        Write<Format>(result, out + column, lanes);
      });
    }
  });
}

}  // namespace
}  // namespace glufuse
