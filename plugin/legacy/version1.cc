// The gated MLPs of format version 1, whose names hold their gates. This table is closed.
#include "activation/attributes.h"
#include "projection/mlp.h"

namespace glufuse {
namespace {

constexpr std::pair<const char*, Gate> kNames[] = {
    {"SwiGLUMLP", Gate::kSwish},       {"ClampedSwiGLUMLP", Gate::kClampedSwish},
    {"ReGLUMLP", Gate::kRelu},         {"GeGLUMLP", Gate::kGelu},
    {"TanhGeGLUMLP", Gate::kTanhGelu},
};

// Gate and value share their tensors, and the biases are cut into panels too.
ProjectionSpec Describe(Gate gate, const Storage& storage, const Attributes& attributes) {
  const int64_t inputs = attributes.Int("input_size", 1, kMaxMatrixSize);
  const int64_t hidden = attributes.Int("hidden_size", 1, kMaxMatrixSize);
  const int64_t outputs = attributes.Int("output_size", 1, kMaxMatrixSize);
  const std::vector<double> sizes = {double(inputs), double(hidden), double(outputs)};
  if (attributes.Values("sizes", Type::kInt64, sizes.size()) != sizes) {
    Fail("attribute 'sizes' disagrees with input_size, hidden_size and output_size");
  }
  const auto panels = [](int64_t N) { return int64_t(CeilDiv(size_t(N), kPanelColumns)); };
  ProjectionSpec projections{storage.format, {}, ReadActivation(gate, attributes)};
  for (const char* scale : {"gate_scale", "value_scale"}) {
    projections.matrices.push_back({"gate_value", 0, 1, storage.types[0], size_t(inputs),
                                    size_t(hidden), attributes.Scalar(scale),
                                    Shape{panels(hidden), 2, kPanelColumns},
                                    projections.matrices.size(), 2});
  }
  projections.matrices.push_back(
      {"down", 1, 1 + storage.InputsOfAMatrix(), storage.types[1], size_t(hidden), size_t(outputs),
       attributes.Scalar("output_scale"), Shape{panels(outputs), kPanelColumns}});
  return projections;
}

}  // namespace

void AddMlpAliases(std::vector<OpDefinition>& ops) {
  for (const Storage& storage : AllStorages(2, Version1Formats())) {
    const std::string format = storage.format->suffix;
    // Here "Half" stands for either 16-bit type, and a node never has both.
    const int narrow = (storage.types[0] != Type::kFloat32) + (storage.types[1] != Type::kFloat32);
    if (narrow == 2 && storage.types[0] != storage.types[1]) continue;
    for (const auto& entry : kNames) {
      const auto create = [=](const Attributes& attributes, const InstructionSet& set) {
        return std::make_unique<Mlp>(Describe(entry.second, storage, attributes), attributes, set);
      };
      for (const Type x : kFloatTypes) {
        ops.push_back({entry.first + format + (narrow ? "Half" : ""),
                       storage.Inputs({x}),
                       {x},
                       OutputShape::kLastIsWidth,
                       {},
                       create});
      }
    }
  }
}

}  // namespace glufuse
