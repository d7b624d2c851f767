// A packed matrix, with the scale and bias of its product.
#pragma once

#include <algorithm>

#include "gemm/formats.h"

namespace glufuse {

constexpr size_t kMostParts = 3;

struct Matrix {
  // Panels of float32, with no scale or bias.
  static Matrix OfFloats(const Method& method, const float* panels, size_t depth, size_t width) {
    Matrix matrix = {};
    matrix.method = &method;
    matrix.multiply = method.set.floats->dense.multiply;
    matrix.depth = depth;
    matrix.width = width;
    matrix.type = Type::kFloat32;
    matrix.parts[0] = panels;
    matrix.depth_bytes = kPanelColumns * sizeof(float);
    matrix.part_strides[0] = RoundUp(depth, kDepthStep) * matrix.depth_bytes;
    matrix.scale = 1;
    return matrix;
  }

  size_t Panels() const { return CeilDiv(width, kPanelColumns); }
  size_t Columns(size_t panel) const {
    return std::min(kPanelColumns, width - panel * kPanelColumns);
  }

  Panel PanelAt(size_t index) const {
    const auto part = [&](size_t i) { return Offset(parts[i], index * part_strides[i]); };
    return {type, part(0), part(1), part(2), block_size};
  }

  // Not a pointer: it may lie past the end of the tensor.
  uintptr_t AddressOf(size_t panel, size_t k) const {
    return reinterpret_cast<uintptr_t>(parts[0]) + panel * part_strides[0] + k * depth_bytes;
  }

  size_t WeightBytes() const { return Panels() * depth * depth_bytes; }

  const Method* method;
  const Format* format;
  Microkernel multiply;
  size_t depth, width, block_size;
  Type type;  // of its float part
  const void* parts[kMostParts];
  size_t part_strides[kMostParts];  // in bytes, from one panel to the next
  size_t depth_bytes;               // of a panel's weights at one depth
  float scale;
  const float* bias;  // or null
  size_t bias_stride;
};

}  // namespace glufuse
