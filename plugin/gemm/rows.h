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
  // `memory` holds method.RowBytes(depth) for each row.
  Rows(const Method& method, void* memory, size_t count)
      : Rows(method, memory, method.ChunkBytes(), count * method.ChunkBytes()) {}

  // The source's own rows from `first` on, if the products can read them where they are, and a
  // copy would not pay. `rereads` is whether several panels and several rows will meet.
  static std::optional<Rows> InPlace(const Method& method, const Source& source, size_t first,
                                     bool rereads);

  // Float32 rows that are padded to kDepthStep, and lie `stride` floats apart.
  static Rows Plain(const Method& method, const float* data, size_t stride) {
    return {method, const_cast<float*>(data), stride * sizeof(float), sizeof(FloatChunk)};
  }

  // Whether rows this many floats apart fall into too few sets of the L1 cache.
  static bool Collide(size_t stride) { return stride * sizeof(float) % 2048 == 0; }

  size_t row_stride() const { return row_stride_; }
  size_t chunk_stride() const { return chunk_stride_; }

  // The share of `row` in the chunk that holds depth `k`.
  void* At(size_t k, size_t row) const {
    return Offset(memory_, k / kChunkDepth * chunk_stride_ + row * row_stride_);
  }

  // Fills the rows [begin, end) from those of `source` that lie `skipped` further on.
  void Load(const Source& source, size_t skipped, size_t begin, size_t end) const;

  // Fills one group of values at depth `k`, from one panel's worth that `fill(values, stride)`
  // writes for each row. If they become 8-bit, it writes them to `staging` first.
  template <class Fill>
  void StoreGroup(size_t k, size_t row, size_t rows, float* staging, Fill fill) const {
    static_assert(kGroupDepth == kPanelColumns);
    if (!method_.int8()) {
      return fill(static_cast<float*>(At(k, row)) + k % kChunkDepth, kChunkDepth);
    }
    fill(staging, kPanelColumns);
    Quantize(staging, kPanelColumns, k, row, rows);
  }

  // 16-bit rows are stored as floats until their chunks are whole, and then rounded in place.
  void Round(size_t depth, size_t begin, size_t end) const;

 private:
  Rows(const Method& method, void* memory, size_t row_stride, size_t chunk_stride)
      : method_(method), memory_(memory), row_stride_(row_stride), chunk_stride_(chunk_stride) {}

  void Quantize(const float* values, size_t stride, size_t k, size_t row, size_t rows) const {
    method_.int8()->quantize(values, stride, rows, At(k, row), k % kChunkDepth);
  }

  const Method& method_;
  void* memory_;
  size_t row_stride_, chunk_stride_;
};

}  // namespace glufuse
