// A packed matrix, with the scale and bias of its product.
#pragma once

#include <algorithm>

#include "gemm/formats.h"

namespace glufuse {

constexpr size_t kMostParts = 3;

struct Matrix {
  size_t Panels() const { return CeilDiv(width, kPanelColumns); }
  size_t Columns(size_t panel) const {
    return std::min(kPanelColumns, width - panel * kPanelColumns);
  }

  Panel PanelAt(size_t index) const {
    return {first.type, Offset(first.weights, index * part_strides[0]),
            Offset(first.scales, index * part_strides[1]),
            Offset(first.zero_points, index * part_strides[2]), first.block_size};
  }

  // Not a pointer: it may lie past the end of the tensor.
  uintptr_t AddressOf(size_t panel, size_t k) const {
    return reinterpret_cast<uintptr_t>(first.weights) + panel * part_strides[0] + k * depth_bytes;
  }

  size_t WeightBytes() const { return Panels() * depth * depth_bytes; }

  const Method* method;
  size_t depth, width;
  Panel first;
  size_t part_strides[kMostParts];  // in bytes, from one panel to the next
  size_t depth_bytes;               // of a panel's weights at one depth
  float scale;
  const float* bias;  // or null
  size_t bias_stride;
};

}  // namespace glufuse
