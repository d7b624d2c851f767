// A block of rows, laid out or quantized once for all the products that read them.
#pragma once

#include "gemm/formats.h"

namespace glufuse {

// A row becomes row / sqrt(mean(row^2) + epsilon) * weights.
struct Normalization {
  const float* weights;  // or null, for none
  float epsilon;
};

struct Source {
  Type type;  // float32, if it is normalized
  const void* data;
  size_t depth;
  Normalization normalization;
};

class Rows {
 public:
  // `memory` holds method.rows.RowBytes(depth) for each row.
  Rows(const Method& method, void* memory, size_t count)
      : method_(method), memory_(memory), count_(count) {}

  size_t count() const { return count_; }

  // The share of `row` in the chunk that holds depth `k`.
  void* At(size_t k, size_t row) const {
    return Offset(memory_, (k / kChunkDepth * count_ + row) * method_.rows.ChunkBytes());
  }

  // Fills the rows [begin, end) from those of `source` that lie `skipped` further on.
  void Load(const Source& source, size_t skipped, size_t begin, size_t end) const;

  // Fills one group of values at depth `k`, from one panel's worth that `fill(values, stride)`
  // writes for each row. If they have to be quantized, it writes them to `staging` first.
  template <class Fill>
  void StoreGroup(size_t k, size_t row, size_t rows, float* staging, Fill fill) const {
    static_assert(kGroupDepth == kPanelColumns);
    if (!method_.rows.is_quantized) {
      return fill(static_cast<float*>(At(k, row)) + k % kChunkDepth, kChunkDepth);
    }
    fill(staging, kPanelColumns);
    Quantize(staging, kPanelColumns, k, row, rows);
  }

 private:
  void Quantize(const float* values, size_t stride, size_t k, size_t row, size_t rows) const {
    method_.set.integers->quantize(values, stride, rows, static_cast<Int8Chunk*>(At(k, row)),
                                   k % kChunkDepth / kGroupDepth, method_.rows.implied_zero_point);
  }

  const Method& method_;
  void* memory_;
  size_t count_;
};

}  // namespace glufuse
