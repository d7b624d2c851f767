// One output of a Linear or an MLP, with the residual and the normalization that follow its
// product.
#pragma once

#include "gemm/driver.h"
#include "projection/kept_rows.h"

namespace glufuse {

// A residual of the product's shape is added in the epilogue, and one that broadcasts afterwards.
class ProjectionOutput {
 public:
  ProjectionOutput() = default;
  // `normalization` is a layer normalization of the sum, or has no weights.
  ProjectionOutput(Context& context, size_t index, const Tensor& x, size_t N,
                   const std::optional<Tensor>& residual, const Normalization& normalization);

  // An empty output needs no computing.
  bool is_empty() const { return count_ == 0; }
  Output For(const RowBlock& block, const Source& source) const;
  // Call this once a block's results are stored, while they are still in the cache.
  void FinishBlock(const RowBlock& block, const Source& source, const FloatKernels& kernels) const;
  // Call this after the last block.
  void Finish(Context& context, const KeptRows& kept, const FloatKernels& kernels) const;

 private:
  size_t N() const { return size_t(shape_.back()); }
  void AddBroadcastResidual(Context& context) const;
  void NormalizeRow(size_t row, const FloatKernels& kernels) const;

  Shape shape_;       // The shape of the product, before any broadcast.
  size_t count_ = 0;  // The number of elements in the output.
  Output output_;
  std::optional<Tensor> broadcast_;
  Normalization normalization_;
};

}  // namespace glufuse
