#include "experts/stack.h"

namespace glufuse {
namespace {

MatrixSpec SpecOfAll(MatrixSpec spec, const Attributes& attributes, size_t experts, size_t count) {
  spec.panel_axes = {int64_t(experts), int64_t(CeilDiv(spec.N, kPanelColumns)), int64_t(count)};
  spec.N = ElementCount(spec.panel_axes) * kPanelColumns;
  if (attributes.Int("biased_" + std::to_string(spec.number), 0, 1)) {
    spec.bias_shape = spec.panel_axes;
    spec.bias_shape.insert(spec.bias_shape.end(), {1, kPanelColumns});
  }
  return spec;
}

}  // namespace

ExpertStack::ExpertStack(const Attributes& attributes, size_t number, size_t first_input,
                         size_t experts, size_t count, const RowEncoding& encoding,
                         const InstructionSet& set)
    : spec_(MatrixSpec::Read(attributes, &ReadFormat(attributes), number, first_input)),
      count_(count),
      stored_(attributes, SpecOfAll(spec_, attributes, experts, count), encoding, set),
      shares_(experts) {}

void ExpertStack::Select(const Matrix& all, size_t expert, Matrix* matrices) const {
  for (size_t i = 0; i < count_; ++i) {
    const size_t first_panel = expert * CeilDiv(spec_.N, kPanelColumns) * count_ + i;
    Matrix& matrix = matrices[i] = all;
    matrix.N = spec_.N;
    for (size_t part = 0; part < kMaxParts; ++part) {
      matrix.parts[part] = Offset(all.parts[part], first_panel * all.part_strides[part]);
      matrix.part_strides[part] *= count_;
    }
    if (matrix.bias) matrix.bias += first_panel * all.bias_stride;
    matrix.bias_stride *= count_;
  }
}

}  // namespace glufuse
