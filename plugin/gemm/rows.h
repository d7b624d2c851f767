// The left operand of a product. Its rows are encoded once for all the products that read them.
#pragma once

#include "gemm/row_encodings.h"

namespace glufuse {

// Lists the rows of a tensor that a product computes, in rising order.
struct RowIndices {
  size_t operator[](size_t row) const { return indices ? indices[row] : first + row; }
  RowIndices From(size_t row) const { return {indices ? indices + row : nullptr, first + row}; }
  bool AreAdjacent(size_t row, size_t count) const {
    return !indices || indices[row + count - 1] - indices[row] == count - 1;
  }
  // Returns how many of the `count` rows from `row` on are adjacent in the tensor.
  size_t RunAt(size_t row, size_t count) const {
    if (AreAdjacent(row, count)) return count;
    size_t run = 1;
    while (indices[row + run] == indices[row] + run) ++run;
    return run;
  }

  const size_t* indices = nullptr;  // If it is null, they are all rows from `first` on.
  size_t first = 0;
};

struct Source {
  Type type;  // It must be float32 if the rows are normalized.
  const void* data;
  size_t K;
  Normalization normalization;
  const float* shares = nullptr;  // Rows of digits need their WeightShares.
  RowIndices rows = {};
};

class Rows {
 public:
  // `memory` must hold encoding.RowBytes(K) for each row.
  Rows(const RowEncoding& encoding, void* memory, size_t count)
      : Rows(encoding, memory, encoding.chunk_bytes, count * encoding.chunk_bytes) {}

  // Returns the source's own rows from `first` on, if the products can read them in place and a
  // copy would not pay. `rereads` says that several rows will be multiplied by several panels.
  static std::optional<Rows> InPlace(const RowEncoding& encoding, const Source& source,
                                     size_t first, bool rereads);

  // Views float32 rows that are padded to kKStep and lie `stride` floats apart.
  static Rows Plain(const RowEncoding& encoding, const float* data, size_t stride) {
    return {encoding, const_cast<float*>(data), stride * sizeof(float), sizeof(FloatChunk)};
  }

  // Whether rows that lie this many floats apart fall into too few sets of the L1 cache.
  static bool Collide(size_t stride) { return stride % kCollidingStride == 0; }

  size_t row_stride() const { return row_stride_; }
  size_t chunk_stride() const { return chunk_stride_; }

  // Returns the part of `row` that lies in the chunk which holds index `k`.
  void* At(size_t k, size_t row) const {
    return Offset(memory_, k / kChunkK * chunk_stride_ + row * row_stride_);
  }

  Rows From(size_t row) const { return {encoding_, At(0, row), row_stride_, chunk_stride_}; }

  // Fills the rows [begin, end). Row i comes from row `skipped` + i of the source.
  void Load(const Source& source, size_t skipped, size_t begin, size_t end) const;

  // Fills one group of values at index `k` of each row. `fill(values, stride)` writes them as
  // float32: directly into the rows, or into `staging` if they have to be quantized.
  template <class Fill>
  void StoreGroup(size_t k, size_t row, size_t rows, float* staging, Fill fill) const {
    static_assert(kGroupSize == kPanelColumns);
    if (!encoding_.int8) {
      return fill(static_cast<float*>(At(k, row)) + k % kChunkK, kChunkK);
    }
    fill(staging, kPanelColumns);
    Quantize(staging, kPanelColumns, k, row, rows);
  }

  // Rounds rows in place. An encoding with one scale for a whole chunk keeps them in float32 until
  // their chunks are complete.
  void Round(size_t K, const float* shares, size_t begin, size_t end) const;

 private:
  Rows(const RowEncoding& encoding, void* memory, size_t row_stride, size_t chunk_stride)
      : encoding_(encoding),
        memory_(memory),
        row_stride_(row_stride),
        chunk_stride_(chunk_stride) {}

  void Quantize(const float* values, size_t stride, size_t k, size_t row, size_t rows) const {
    encoding_.int8->quantize(values, stride, rows, At(k, row), k % kChunkK);
  }

  const RowEncoding& encoding_;
  void* memory_;
  size_t row_stride_, chunk_stride_;
};

}  // namespace glufuse
