#include "projection/output.h"

#include "host/operands.h"

namespace glufuse {

ProjectionOutput::ProjectionOutput(Context& context, size_t index, const Tensor& x, size_t N,
                                   const std::optional<Tensor>& residual,
                                   const Normalization& normalization)
    : shape_(x.shape), output_{x.type, nullptr, nullptr}, normalization_(normalization) {
  shape_.back() = int64_t(N);
  Shape larger;
  if (residual && residual->shape == shape_) {
    output_.residual = static_cast<const float*>(residual->data);
  } else if (residual) {
    larger = Operands::Broadcast(shape_, residual->shape).shape;
    broadcast_ = residual;
  }
  const Shape& whole = broadcast_ ? larger : shape_;
  if (normalization.weights && whole.back() != shape_.back()) {
    Fail("the residual is wider than the weights of the output's normalization");
  }
  count_ = ElementCount(whole);
  output_.data = context.Output(whole, index);
}

Output ProjectionOutput::For(const RowBlock& block, const Source& source) const {
  Output output = output_;
  output.rows = source.rows.From(block.first_row());
  return output;
}

void ProjectionOutput::NormalizeRow(size_t row, const FloatKernels& kernels) const {
  kernels.normalize(static_cast<float*>(output_.data) + row * N(), N(), normalization_);
}

void ProjectionOutput::FinishBlock(const RowBlock& block, const Source& source,
                                   const FloatKernels& kernels) const {
  if (!normalization_.weights || broadcast_) return;
  const RowIndices rows = source.rows.From(block.first_row());
  block.ForEachRows(N(), [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) NormalizeRow(rows[row], kernels);
  });
}

void ProjectionOutput::Finish(Context& context, const KeptRows& kept,
                              const FloatKernels& kernels) const {
  kept.ClearSkipped(context, output_.data, N() * SizeOf(output_.type));
  if (!broadcast_) return;
  AddBroadcastResidual(context);
  if (!normalization_.weights) return;
  const size_t rows = count_ / N();
  ForEachRange(context, rows, Grain(rows, N(), 1), [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) NormalizeRow(row, kernels);
  });
}

void ProjectionOutput::AddBroadcastResidual(Context& context) const {
  const Operands operands = Operands::Broadcast(shape_, broadcast_->shape);
  float* y = static_cast<float*>(output_.data);
  const auto* residual = static_cast<const float*>(broadcast_->data);
  const size_t count = count_;
  if (count == ElementCount(shape_)) {
    const auto add = [&](const void*, const void* added, size_t out, size_t length) {
      for (size_t i = 0; i < length; ++i) y[out + i] += static_cast<const float*>(added)[i];
    };
    const size_t grain = Grain(count, 1, kPanelColumns);
    return ForEachRange(context, count, grain, [&](size_t begin, size_t end) {
      operands.ForEachRun(y, residual, sizeof(float), begin, end, add);
    });
  }
  // The product itself is broadcast. It lies at the start of the output, so the last elements are
  // written first.
  for (size_t out = count; out-- > 0;) {
    const auto [product, added] = operands.Sources(out);
    y[out] = y[product] + residual[added];
  }
}

}  // namespace glufuse
