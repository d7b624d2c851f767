#include "projection/kernel.h"

namespace glufuse {
namespace {

constexpr size_t kNormalizationInput = 1, kResidualInput = 2;
// The values of the attribute `normalizes`.
constexpr int64_t kLayerNormalization = 2;

// Whether a node has each of the inputs that follow its matrices, in their order.
struct LastInputs {
  explicit LastInputs(const Attributes& attributes)
      : norm_bias(attributes.FindInt("normalizes") == kLayerNormalization),
        output_norm(attributes.Flag("normalizes_output")),
        kept(attributes.Flag("takes_kept")) {}
  size_t count() const { return size_t(norm_bias + 2 * output_norm + kept); }

  bool norm_bias, output_norm, kept;
};

}  // namespace

Schema ProjectionSchema() { return VariadicSchema(WithWeightTypes({}), Type::kFloat32); }

Signature ProjectionTypes(const Attributes& attributes, size_t matrices, size_t outputs) {
  const Format& format = ReadFormat(attributes);
  std::vector<Type> inputs(kResidualInput + (outputs == 1), Type::kFloat32);
  for (size_t i = 0; i < matrices; ++i) {
    AppendPartTypes(attributes, format, inputs);
    inputs.push_back(Type::kFloat32);
  }
  inputs.insert(inputs.end(), LastInputs(attributes).count(), Type::kFloat32);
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
  const LastInputs last(attributes);
  size_t next = attributes.InputTypes().size() - last.count();
  if (attributes.Int("normalizes", 0, kLayerNormalization)) {
    spec.input_norm = {kNormalizationInput, {}, attributes.Scalar("epsilon")};
    if (last.norm_bias) spec.input_norm->bias = next++;
  }
  if (last.output_norm) {
    if (outputs > 1) Fail("only a node with one output can normalize it");
    spec.output_norm = {next, next + 1, attributes.Scalar("output_epsilon")};
    next += 2;
  }
  if (last.kept) spec.kept = next;
  spec.adds_residual = takes_residual && attributes.Int("adds_residual", 0, 1);
  return spec;
}

StoredNormalization::StoredNormalization(const Attributes& attributes, const NormSpec& spec,
                                         size_t size)
    : weights_(attributes, spec.weights, "normalization weights", {int64_t(size)}),
      epsilon_(spec.epsilon) {
  if (spec.bias) bias_.emplace(attributes, *spec.bias, "normalization bias", Shape{int64_t(size)});
}

Normalization StoredNormalization::Read(Context& context) const {
  return {static_cast<const float*>(weights_.Read(context)), epsilon_,
          bias_ ? static_cast<const float*>(bias_->Read(context)) : nullptr};
}

ProjectionKernel::ProjectionKernel(const ProjectionSpec& spec, const Attributes& attributes,
                                   const InstructionSet& set)
    : plan_(attributes),
      rows_(ChooseRows(attributes, *spec.matrices[0].format, spec.matrices.size(), set)),
      activation_(spec.activation),
      adds_residual_(spec.adds_residual),
      kept_input_(spec.kept),
      digit_rows_(DigitRows(set)) {
  for (const MatrixSpec& matrix : spec.matrices) {
    matrices_.emplace_back(attributes, matrix, rows_.encoding, set);
    max_digit_rows_ = std::min(max_digit_rows_, matrices_.back().max_digit_rows());
  }
  if (spec.input_norm) input_norm_.emplace(attributes, *spec.input_norm, matrices_[0].K());
  if (spec.output_norm) output_norm_.emplace(attributes, *spec.output_norm, matrices_.back().N());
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

KeptRows ProjectionKernel::ReadKept(Context& context, const Tensor& x) const {
  return {context, kept_input_, ElementCount(x.shape, 0, x.shape.size() - 1)};
}

ProjectionOutput ProjectionKernel::MakeOutput(Context& context, size_t index, const Tensor& x,
                                              size_t N) const {
  std::optional<Tensor> residual;
  if (adds_residual_) residual = context.Input(kResidualInput);
  return {context, index,    x,
          N,       residual, output_norm_ ? output_norm_->Read(context) : Normalization{}};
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
    Context& context, const Tensor& x, const KeptRows& kept, Matrix (&matrices)[kMaxProjections],
    size_t readers, const std::function<void(RowBlock&, const Source&)>& body) const {
  if (kept.count() == 0) return;
  GemmShape gemm_shape{kept.count(), row_bytes_, 0, 0, 0};
  for (size_t i = 0; i < matrices_.size(); ++i) {
    matrices[i] = matrices_[i].Read(context);
    gemm_shape.weights += matrices[i].Panels() * kPanelColumns * RoundUp(matrices[i].K, kKStep);
    gemm_shape.K = std::max(gemm_shape.K, matrices[i].K);
    gemm_shape.weight_bytes += matrices[i].WeightBytes();
  }
  if (gemm_shape.rows <= max_digit_rows_) TryDigits(matrices, readers);
  const Normalization normalization = input_norm_ ? input_norm_->Read(context) : Normalization{};
  const Source source = {x.type,        x.data, matrices[0].K, normalization, matrices[0].shares,
                         kept.indices()};
  GemmDriver(context, *matrices[0].encoding, limits_, gemm_shape)
      .ForEachBlock([&](RowBlock& block) { body(block, source); });
}

}  // namespace glufuse
