// A packed matrix, with the scale and bias of its product.
#pragma once

#include <algorithm>

#include "gemm/row_encodings.h"

namespace glufuse {

constexpr size_t kMaxParts = 3;

struct Matrix {
  // Views panels of float32 weights, with no scale or bias.
  static Matrix OfFloats(const RowEncoding& encoding, const float* panels, size_t K, size_t N) {
    Matrix matrix = {};
    matrix.encoding = &encoding;
    matrix.multiply = encoding.floats->dense.multiply;
    matrix.K = K;
    matrix.N = N;
    matrix.type = Type::kFloat32;
    matrix.parts[0] = panels;
    matrix.bytes_per_k = kPanelColumns * sizeof(float);
    matrix.part_strides[0] = RoundUp(K, kKStep) * matrix.bytes_per_k;
    matrix.scale = 1;
    return matrix;
  }

  size_t Panels() const { return CeilDiv(N, kPanelColumns); }
  size_t Columns(size_t panel) const { return std::min(kPanelColumns, N - panel * kPanelColumns); }

  Panel PanelAt(size_t index) const {
    const auto part = [&](size_t i) { return Offset(parts[i], index * part_strides[i]); };
    return {type, part(0), part(1), part(2), block_size};
  }

  // Returns an address for prefetching. It is not a pointer, because it may lie past the end of the
  // tensor.
  uintptr_t AddressOf(size_t panel, size_t k) const {
    return reinterpret_cast<uintptr_t>(parts[0]) + panel * part_strides[0] + k * bytes_per_k;
  }

  // Prefetches the first bytes of a panel of codes from index k on, and its first scales.
  void PrefetchStart(size_t panel, size_t k, size_t bytes) const {
    const size_t block_bytes = kPanelColumns * SizeOf(type);
    const uintptr_t scales = reinterpret_cast<uintptr_t>(PanelAt(panel).scales);
    const auto prefetch = [](uintptr_t start, size_t count) {
      for (size_t line = 0; line < count; line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + line), 0, 2);
      }
    };
    prefetch(scales + k / block_size * block_bytes, kBlocksAhead * block_bytes);
    prefetch(AddressOf(panel, k), bytes);
  }

  // Switches it to rows of digits, whose values have these WeightShares.
  void UseDigits(const RowEncoding& digit_rows, const float* weight_shares) {
    encoding = &digit_rows;
    multiply = digits.multiply;
    shares = weight_shares;
  }

  size_t WeightBytes() const { return Panels() * K * bytes_per_k; }

  const RowEncoding* encoding;
  Microkernel multiply;
  decltype(Decoder::read_column) read_column;
  DigitKernel digits;   // Its `max_rows` is 0 if this matrix never multiplies rows of digits.
  const float* shares;  // While it does, these are the WeightShares of those rows.
  size_t K, N, block_size;
  Type type;  // The type of its weights or, if those are quantized, of its scales.
  const void* parts[kMaxParts];
  size_t part_strides[kMaxParts];  // in bytes, from one panel to the next
  size_t bytes_per_k;              // The size of a panel's weights at one k.
  float scale;
  const float* bias;  // or null
  size_t bias_stride;
};

}  // namespace glufuse
