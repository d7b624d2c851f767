#include "projection/kernel.h"

#include "host/operands.h"

namespace glufuse {
namespace {

constexpr size_t kNormalizationInput = 1, kResidualInput = 2;

}  // namespace

ProjectionSpec ProjectionSpec::Read(const Attributes& attributes, const Storage& storage,
                                    bool takes_residual) {
  ProjectionSpec projections{storage.format, {}, {}};
  size_t input = kResidualInput + takes_residual;
  for (const Type type : storage.types) {
    projections.matrices.push_back(
        StoredMatrix::DescribeProjection(attributes, projections.matrices.size(), input, type));
    input += storage.InputsOfAMatrix();
  }
  if (attributes.Values("normalizes", Type::kInt64, 1)[0] != 0) {
    projections.epsilon = attributes.Scalar("epsilon");
  }
  projections.adds_residual = takes_residual && attributes.Int("adds_residual", 0, 1);
  return projections;
}

ProjectionOutput::ProjectionOutput(Context& context, size_t index, const Tensor& x, size_t N,
                                   bool adds_residual)
    : shape_(x.shape), output_{x.type, nullptr, nullptr} {
  shape_.back() = int64_t(N);
  Shape larger;
  if (adds_residual) {
    const Tensor residual = context.Input(kResidualInput);
    if (residual.shape == shape_) {
      output_.residual = static_cast<const float*>(residual.data);
    } else {
      larger = Operands::Broadcast(shape_, residual.shape).shape;
      broadcast_ = residual;
    }
  }
  const Shape& whole = broadcast_ ? larger : shape_;
  count_ = ElementCount(whole);
  output_.data = context.Output(whole, index);
}

void ProjectionOutput::AddBroadcastResidual(Context& context) const {
  if (!broadcast_) return;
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
  // The product is repeated. It lies at the output's start, so the last elements go first.
  for (size_t out = count; out-- > 0;) {
    const auto [product, added] = operands.Sources(out);
    y[out] = y[product] + residual[added];
  }
}

ProjectionKernel::ProjectionKernel(const ProjectionSpec& projections, const Attributes& attributes,
                                   const InstructionSet& set)
    : plan_(attributes),
      encoding_(*projections.format, attributes, projections.matrices.size(), set),
      activation_(projections.activation),
      adds_residual_(projections.adds_residual),
      epsilon_(projections.epsilon.value_or(0)) {
  for (const StoredMatrix::Description& description : projections.matrices) {
    matrices_.emplace_back(attributes, encoding_, *projections.format, description);
  }
  if (projections.epsilon) {
    normalization_weights_.emplace(attributes, kNormalizationInput, "normalization weights",
                                   Shape{int64_t(matrices_[0].K())});
  }
}

void ProjectionKernel::ReadLimits(const Attributes& attributes, size_t rows, size_t row_bytes) {
  plan_.RequireWorkspace(MinWorkerBytes(rows));
  const int64_t min = encoding_.float_option ? 0 : int64_t(rows * row_bytes);
  const size_t shared = size_t(attributes.Int("shared_workspace_bytes", min, int64_t{1} << 46));
  rows = std::min(rows, shared / row_bytes);
  if (rows == 0) {
    Fail(std::string("the workspace is too small for the session option ") +
         encoding_.float_option +
         "; drop the option, or open the model with glufuse.InferenceSession");
  }
  limits_ = {rows, plan_.workspace_bytes};
  row_bytes_ = row_bytes;
}

Tensor ProjectionKernel::ReadInput(Context& context) const {
  Tensor x = context.Input(0);
  const size_t K = matrices_[0].K();
  if (x.shape.empty() || size_t(x.shape.back()) != K) {
    Fail("the input's shape " + Describe(x.shape) + " does not end in the weights' depth, " +
         std::to_string(K));
  }
  return x;
}

Source ProjectionKernel::SourceOf(Context& context, const Tensor& x) const {
  const void* weights = normalization_weights_ ? normalization_weights_->Read(context) : nullptr;
  return {x.type, x.data, matrices_[0].K(), {static_cast<const float*>(weights), epsilon_}};
}

void ProjectionKernel::ForEachBlock(Context& context, const Tensor& x,
                                    Matrix (&matrices)[kMaxProjections],
                                    const std::function<void(RowBlock&)>& body) const {
  GemmShape gemm_shape{ElementCount(x.shape, 0, x.shape.size() - 1), row_bytes_, 0, 0, 0};
  for (size_t i = 0; i < matrices_.size(); ++i) {
    matrices[i] = matrices_[i].Read(context);
    gemm_shape.weights += matrices[i].Panels() * kPanelColumns * RoundUp(matrices[i].K, kKStep);
    gemm_shape.K = std::max(gemm_shape.K, matrices[i].K);
    gemm_shape.weight_bytes += matrices[i].WeightBytes();
  }
  GemmDriver(context, encoding_, limits_, gemm_shape).ForEachBlock(body);
}

}  // namespace glufuse
