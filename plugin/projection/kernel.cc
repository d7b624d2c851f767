#include "projection/kernel.h"

#include "host/operands.h"

namespace glufuse {
namespace {

constexpr size_t kNormalizationInput = 1, kResidualInput = 2;

}  // namespace

Schema ProjectionSchema() { return VariadicSchema(WithWeightTypes({}), Type::kFloat32); }

Signature ProjectionTypes(const Attributes& attributes, size_t matrices, size_t outputs) {
  const Format& format = ReadFormat(attributes);
  std::vector<Type> inputs(kResidualInput + (outputs == 1), Type::kFloat32);
  for (size_t i = 0; i < matrices; ++i) {
    AppendPartTypes(attributes, format, inputs);
    inputs.push_back(Type::kFloat32);
  }
  return {inputs, std::vector(outputs, Type::kFloat32)};
}

std::optional<SymbolicShape> ProjectedShape(const ShapeContext& node, int64_t number,
                                            bool takes_residual) {
  SymbolicShape shape = node.InputShape(0);
  shape.Set(shape.sizes.size() - 1, node.FindInt("N_" + std::to_string(number)).value_or(-1));
  // A residual of another shape may broadcast the result.
  const bool adds_residual = takes_residual && node.FindInt("adds_residual") != 0;
  if (!adds_residual || node.InputShape(kResidualInput) == shape) return shape;
  return {};
}

ProjectionSpec ProjectionSpec::Read(const Attributes& attributes, size_t matrices, size_t outputs) {
  const Format& format = ReadFormat(attributes);
  const bool takes_residual = outputs == 1;
  ProjectionSpec spec;
  for (size_t i = 0; i < matrices; ++i) {
    const std::string end = "_" + std::to_string(i);
    const size_t first_input = kResidualInput + takes_residual + i * (format.parts.size() + 1);
    MatrixSpec matrix = MatrixSpec::Read(attributes, &format, i, first_input);
    matrix.scale = attributes.Scalar("scale" + end);
    if (attributes.Int("biased" + end, 0, 1)) matrix.bias_shape = {int64_t(matrix.N)};
    spec.matrices.push_back(matrix);
  }
  if (attributes.Int("normalizes", 0, 1)) spec.epsilon = attributes.Scalar("epsilon");
  spec.adds_residual = takes_residual && attributes.Int("adds_residual", 0, 1);
  return spec;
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
  // The product itself is broadcast. It lies at the start of the output, so the last elements are
  // written first.
  for (size_t out = count; out-- > 0;) {
    const auto [product, added] = operands.Sources(out);
    y[out] = y[product] + residual[added];
  }
}

ProjectionKernel::ProjectionKernel(const ProjectionSpec& spec, const Attributes& attributes,
                                   const InstructionSet& set)
    : plan_(attributes),
      rows_(ChooseRows(attributes, *spec.matrices[0].format, spec.matrices.size(), set)),
      activation_(spec.activation),
      adds_residual_(spec.adds_residual),
      epsilon_(spec.epsilon.value_or(0)),
      digit_rows_(DigitRows(set)) {
  for (const MatrixSpec& matrix : spec.matrices) {
    matrices_.emplace_back(attributes, matrix, rows_.encoding, set);
    max_digit_rows_ = std::min(max_digit_rows_, matrices_.back().max_digit_rows());
  }
  if (spec.epsilon) {
    normalization_weights_.emplace(attributes, kNormalizationInput, "normalization weights",
                                   Shape{int64_t(matrices_[0].K())});
  }
}

void ProjectionKernel::ReadLimits(const Attributes& attributes, size_t rows, size_t row_bytes) {
  plan_.RequireWorkspace(MinWorkerBytes(rows));
  const int64_t min = rows_.float_option ? 0 : int64_t(rows * row_bytes);
  const size_t shared = size_t(attributes.Int("shared_workspace_bytes", min, int64_t{1} << 46));
  rows = std::min(rows, shared / row_bytes);
  if (rows == 0) {
    Fail(std::string("the workspace is too small for the session option ") + rows_.float_option +
         "; drop the option, or open the model with glufuse.InferenceSession");
  }
  limits_ = {rows, plan_.workspace_bytes};
  row_bytes_ = row_bytes;
}

Tensor ProjectionKernel::ReadInput(Context& context) const {
  Tensor x = context.Input(0);
  const size_t K = matrices_[0].K();
  if (x.shape.empty() || size_t(x.shape.back()) != K) {
    Fail("the input's shape " + Describe(x.shape) + " does not end in the weights' K, " +
         std::to_string(K));
  }
  return x;
}

void ProjectionKernel::TryDigits(Matrix* matrices, size_t readers) const {
  const size_t count = matrices_.size();
  const float* input = input_shares_.Of(matrices, readers);
  const float* hidden = readers < count ? hidden_shares_.Of(matrices + readers, 1) : input;
  if (!input || !hidden) return;
  for (size_t i = 0; i < count; ++i)
    matrices[i].UseDigits(digit_rows_, i < readers ? input : hidden);
}

void ProjectionKernel::ForEachBlock(
    Context& context, const Tensor& x, Matrix (&matrices)[kMaxProjections], size_t readers,
    const std::function<void(RowBlock&, const Source&)>& body) const {
  GemmShape gemm_shape{ElementCount(x.shape, 0, x.shape.size() - 1), row_bytes_, 0, 0, 0};
  for (size_t i = 0; i < matrices_.size(); ++i) {
    matrices[i] = matrices_[i].Read(context);
    gemm_shape.weights += matrices[i].Panels() * kPanelColumns * RoundUp(matrices[i].K, kKStep);
    gemm_shape.K = std::max(gemm_shape.K, matrices[i].K);
    gemm_shape.weight_bytes += matrices[i].WeightBytes();
  }
  if (gemm_shape.rows <= max_digit_rows_) TryDigits(matrices, readers);
  const void* weights = normalization_weights_ ? normalization_weights_->Read(context) : nullptr;
  const Normalization normalization = {static_cast<const float*>(weights), epsilon_};
  const Source source = {x.type, x.data, matrices[0].K, normalization, matrices[0].shares};
  GemmDriver(context, *matrices[0].encoding, limits_, gemm_shape)
      .ForEachBlock([&](RowBlock& block) { body(block, source); });
}

}  // namespace glufuse
