// Linear: one projection with its epilogues, or two or three of one input.
#include "activation/attributes.h"
#include "projection/kernel.h"

namespace glufuse {
namespace {

class Linear : public ProjectionKernel {
 public:
  Linear(const Storage& storage, const Attributes& attributes, const InstructionSet& set)
      : ProjectionKernel(Describe(storage, attributes), attributes, set) {
    const size_t K = matrices_[0].K();
    for (const StoredMatrix& matrix : matrices_) {
      if (matrix.K() != K) Fail("the matrices differ in depth");
    }
    ReadLimits(attributes, size_t(attributes.Int("tile", 1, kMaxRowBlock)), encoding_.RowBytes(K));
  }

  void Run(Context& context) const override {
    const Tensor x = ReadInput(context);
    const Source source = SourceOf(context, x);
    const size_t count = matrices_.size();
    ProjectionOutput results[kMaxProjections];
    size_t columns = 0;
    for (size_t i = 0; i < count; ++i) {
      columns += matrices_[i].N();
      results[i] = ProjectionOutput(context, i, x, matrices_[i].N(), adds_residual_);
    }
    if (results[0].is_empty()) return;
    Matrix matrices[kMaxProjections];
    ForEachBlock(context, x, matrices, [&](RowBlock& block) {
      const Rows rows = block.Read(source, columns);
      ToOutput epilogues[kMaxProjections];
      Job jobs[kMaxProjections];
      for (size_t i = 0; i < count; ++i) {
        epilogues[i] = ToOutput(matrices[i], activation_, results[i].From(block.first_row()));
        jobs[i] = {&matrices[i], 1, 0, matrices[i].Panels(), &epilogues[i]};
      }
      block.Multiply(rows, source.K, jobs, count);
    });
    results[0].AddBroadcastResidual(context);
  }

 private:
  static ProjectionSpec Describe(const Storage& storage, const Attributes& attributes) {
    const bool is_alone = storage.types.size() == 1;
    ProjectionSpec projections = ProjectionSpec::Read(attributes, storage, is_alone);
    if (is_alone) projections.activation = ReadChosenActivation(attributes, false);
    return projections;
  }
};

}  // namespace

void AddLinearOps(std::vector<OpDefinition>& ops) {
  for (size_t count = 1; count <= kMaxProjections; ++count) {
    const std::string family = count == 1 ? "Linear" : "Linear" + std::to_string(count);
    const std::vector<Type> first(count == 1 ? 3 : 2, Type::kFloat32);
    for (const Storage& storage : AllStorages(count)) {
      ops.push_back({family + storage.Suffix(),
                     storage.Inputs(first),
                     std::vector(count, Type::kFloat32),
                     OutputShape::kProjected,
                     {},
                     Creator<Linear>(storage)});
    }
  }
}

}  // namespace glufuse
