#include "projection/mlp.h"

#include "activation/attributes.h"
#include "projection/family.h"

namespace glufuse {

Mlp::Mlp(const ProjectionSpec& spec, const Attributes& attributes, const InstructionSet& set)
    : ProjectionKernel(spec, attributes, set) {
  const StoredMatrix &gate = matrices_[0], &value = matrices_.end()[-2], &down = matrices_.back();
  if (value.K() != gate.K() || value.N() != gate.N() || down.K() != gate.N()) {
    Fail("the sizes of the matrices do not fit together");
  }
  if (plan_.tile % kChunkK) Fail("tile must be a multiple of " + std::to_string(kChunkK));
  ReadLimits(
      attributes, size_t(attributes.Int("row_block", 1, kMaxRowBlock)),
      rows_.encoding.RowBytes(gate.K()) + rows_.encoding.RowBytes(HiddenTile()) + TotalsRowBytes());
}

size_t Mlp::TotalsRowBytes() const {
  if (HiddenTile() == HiddenSize()) return 0;
  return CeilDiv(matrices_.back().N(), kPanelColumns) * kPanelRowBytes;
}

void Mlp::Run(Context& context) const {
  const Tensor x = ReadInput(context);
  const ProjectionOutput result = MakeOutput(context, 0, x, matrices_.back().N());
  if (result.is_empty()) return;
  const KeptRows kept = ReadKept(context, x);
  Matrix matrices[kMaxProjections];
  const size_t inner = matrices_.size() - 1;
  const Matrix *value = inner == 2 ? &matrices[1] : nullptr, &down = matrices[inner];
  ForEachBlock(context, x, kept, matrices, inner, [&](RowBlock& block, const Source& source) {
    const Rows input = block.Read(source, inner * HiddenSize()),
               hidden = block.TakeRows(HiddenTile());
    float* totals = TotalsRowBytes() ? block.Take(TotalsRowBytes()) : nullptr;
    const ToOutput store(down, {}, result.For(block, source));
    for (size_t first = 0; first < HiddenSize(); first += HiddenTile()) {
      const size_t units = std::min(HiddenTile(), HiddenSize() - first);
      const ToRows activate(matrices[0], value, activation_, hidden, first);
      const Job up{matrices, inner, first / kPanelColumns, CeilDiv(units, kPanelColumns),
                   &activate};
      block.Multiply(input, source.K, &up, 1);
      block.Complete(hidden, units, down.shares ? down.shares + first : nullptr);
      const bool is_last = first + units == HiddenSize();
      const Job back{&down, 1, 0, down.Panels(), is_last ? &store : nullptr, first, totals};
      block.Multiply(hidden, units, &back, 1);
    }
    result.FinishBlock(block, source, kernels());
  });
  result.Finish(context, kept, kernels());
}

namespace {

// A gated MLP has three matrices, and any other has two.
size_t ReadMlpMatrixCount(const Attributes& attributes) {
  return size_t(attributes.Int("matrices", 2, 3));
}

Signature MlpTypes(const Attributes& attributes) {
  return ProjectionTypes(attributes, ReadMlpMatrixCount(attributes), /*outputs=*/1);
}

std::optional<SymbolicShape> MlpShape(const ShapeContext& node, size_t) {
  return ProjectedShape(node, node.FindInt("matrices") == 3 ? 2 : 1, /*takes_residual=*/true);
}

std::unique_ptr<Kernel> CreateMlp(const Attributes& attributes, const InstructionSet& set) {
  const size_t matrices = ReadMlpMatrixCount(attributes);
  ProjectionSpec spec = ProjectionSpec::Read(attributes, matrices, /*outputs=*/1);
  spec.activation = ReadNamedActivation(attributes, /*has_value=*/matrices == 3);
  if (spec.activation.kind == ActivationKind::kNone) {
    Fail("attribute 'activation' is none, but an MLP needs one");
  }
  return std::make_unique<Mlp>(spec, attributes, set);
}

}  // namespace

OpDefinition MlpOp() {
  return {.schema = ProjectionSchema(),
          .node_types = MlpTypes,
          .output_shape = MlpShape,
          .create = CreateMlp};
}

}  // namespace glufuse
