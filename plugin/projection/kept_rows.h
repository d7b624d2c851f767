// The rows that a node computes, if a mask lets it skip those of padding.
#pragma once

#include "gemm/rows.h"

namespace glufuse {

class KeptRows {
 public:
  // `input` is the index of the mask, if the node has one. The mask has one number for each of the
  // rows, which is 0 for a row to skip. A scalar keeps all of them.
  KeptRows(Context& context, std::optional<size_t> input, size_t rows);

  size_t count() const { return count_; }
  RowIndices indices() const { return {count_ < rows_ ? indices_.data() : nullptr}; }
  // Writes zeros to the skipped rows of a result.
  void ClearSkipped(Context& context, void* result, size_t row_bytes) const;

 private:
  const float* mask_ = nullptr;
  size_t rows_, count_;
  std::vector<size_t> indices_;
};

}  // namespace glufuse
