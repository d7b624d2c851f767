// Linear: one projection with its epilogues, or two or three of one input.
#include "activation/attributes.h"
#include "projection/family.h"
#include "projection/kernel.h"

namespace glufuse {
namespace {

size_t ReadLinearMatrixCount(const Attributes& attributes) {
  return size_t(attributes.Int("matrices", 1, kMaxProjections));
}

ProjectionSpec ReadSpec(const Attributes& attributes) {
  const size_t matrices = ReadLinearMatrixCount(attributes);
  ProjectionSpec spec = ProjectionSpec::Read(attributes, matrices, /*outputs=*/matrices);
  if (matrices == 1) spec.activation = ReadNamedActivation(attributes, /*has_value=*/false);
  return spec;
}

class Linear : public ProjectionKernel {
 public:
  Linear(const Attributes& attributes, const InstructionSet& set)
      : ProjectionKernel(ReadSpec(attributes), attributes, set) {
    const size_t K = matrices_[0].K();
    for (const StoredMatrix& matrix : matrices_) {
      if (matrix.K() != K) Fail("the matrices differ in K");
    }
    ReadLimits(attributes, size_t(attributes.Int("tile", 1, kMaxRowBlock)),
               rows_.encoding.RowBytes(K));
  }

  void Run(Context& context) const override {
    const Tensor x = ReadInput(context);
    const size_t count = matrices_.size();
    ProjectionOutput results[kMaxProjections];
    size_t columns = 0;
    for (size_t i = 0; i < count; ++i) {
      columns += matrices_[i].N();
      results[i] = MakeOutput(context, i, x, matrices_[i].N());
    }
    if (results[0].is_empty()) return;
    const KeptRows kept = ReadKept(context, x);
    Matrix matrices[kMaxProjections];
    ForEachBlock(context, x, kept, matrices, count, [&](RowBlock& block, const Source& source) {
      const Rows rows = block.Read(source, columns);
      ToOutput epilogues[kMaxProjections];
      Job jobs[kMaxProjections];
      for (size_t i = 0; i < count; ++i) {
        epilogues[i] = ToOutput(matrices[i], activation_, results[i].For(block, source));
        jobs[i] = {&matrices[i], 1, 0, matrices[i].Panels(), &epilogues[i]};
      }
      block.Multiply(rows, source.K, jobs, count);
      results[0].FinishBlock(block, source, kernels());
    });
    for (size_t i = 0; i < count; ++i) results[i].Finish(context, kept, kernels());
  }
};

Signature LinearTypes(const Attributes& attributes) {
  const size_t matrices = ReadLinearMatrixCount(attributes);
  return ProjectionTypes(attributes, matrices, /*outputs=*/matrices);
}

std::optional<SymbolicShape> LinearShape(const ShapeContext& node, size_t output) {
  return ProjectedShape(node, int64_t(output), /*takes_residual=*/node.FindInt("matrices") == 1);
}

}  // namespace

OpDefinition LinearOp() {
  return {.schema = ProjectionSchema(),
          .node_types = LinearTypes,
          .output_shape = LinearShape,
          .create = Creator<Linear>()};
}

}  // namespace glufuse
