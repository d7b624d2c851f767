// The gated MLP ops: their names, and the validation of their attributes and inputs.
#include "ops/gates.h"
#include "ops/mlp_block.h"
#include "ops/workspace.h"

namespace glufuse {
namespace {

struct WeightFormat {
  const char* suffix;
  bool four_bit;
  bool zero_points;
};

constexpr WeightFormat kFormats[] = {{"", false, false}, {"Q4", true, false}, {"Q4Z", true, true}};

constexpr int64_t kMaxWidth = int64_t{1} << 24;
constexpr int64_t kMaxRowBlock = int64_t{1} << 16;
constexpr int64_t kIntegerAccuracyLevel = 4;

class GatedMlp : public Kernel {
 public:
  GatedMlp(Gate gate, WeightFormat format, const Attributes& attributes, const InstructionSet& set)
      : format_(format),
        plan_(attributes),
        block_size_(format.four_bit ? size_t(attributes.Int("block_size", 32, 128)) : 0),
        mlp_{set,
             ReadActivation(gate, attributes),
             attributes.Float("gate_scale"),
             attributes.Float("value_scale"),
             attributes.Float("output_scale"),
             size_t(attributes.Int("input_size", 1, kMaxWidth)),
             size_t(attributes.Int("hidden_size", 1, kMaxWidth)),
             size_t(attributes.Int("output_size", 1, kMaxWidth)),
             format.four_bit && attributes.Int("accuracy_level", 0, 4) == kIntegerAccuracyLevel,
             {plan_.tile, size_t(attributes.Int("row_block", 1, kMaxRowBlock)),
              plan_.workspace_bytes}} {
    const std::vector<double> sizes = {double(mlp_.input_size), double(mlp_.hidden_size),
                                       double(mlp_.output_size)};
    if (attributes.Values("sizes", Type::kInt64, sizes.size()) != sizes) {
      Fail("attribute 'sizes' disagrees with input_size, hidden_size and output_size");
    }
    if (block_size_ & (block_size_ - 1)) Fail("block_size must be 32, 64 or 128");
    if (plan_.tile % kChunkDepth) Fail("tile must be a multiple of " + std::to_string(kChunkDepth));
    plan_.RequireWorkspace(MlpWorkerBytes(mlp_.blocking.row_block));
    attributes.Int("shared_workspace_bytes", int64_t(MlpSharedBytes(mlp_, mlp_.blocking.row_block)),
                   int64_t{1} << 46);
  }

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    if (x.shape.empty() || size_t(x.shape.back()) != mlp_.input_size) {
      Fail("the input's shape " + Describe(x.shape) + " does not end in input_size, " +
           std::to_string(mlp_.input_size));
    }
    size_t next = 1;
    const Matrix gate_value =
        ReadMatrix(context, next, "gate_value", mlp_.input_size, {Panels(mlp_.hidden_size), 2});
    const Matrix down =
        ReadMatrix(context, next, "down", mlp_.hidden_size, {Panels(mlp_.output_size)});
    Shape shape = x.shape;
    shape.back() = int64_t(mlp_.output_size);
    RunMlp(context, mlp_, gate_value, down, x.type, x.data, context.Output(shape),
           ElementCount(shape, 0, shape.size() - 1));
  }

 private:
  static int64_t Panels(size_t columns) { return int64_t(CeilDiv(columns, kPanelColumns)); }

  // Reads one projection's inputs, from `next` on.
  Matrix ReadMatrix(Context& context, size_t& next, const char* name, size_t depth,
                    const Shape& panels) const {
    const auto read = [&](const char* part, std::initializer_list<size_t> panel_shape) {
      Shape expected = panels;
      for (const size_t size : panel_shape) expected.push_back(int64_t(size));
      Tensor tensor = context.Input(next++);
      if (tensor.shape != expected) {
        Fail(std::string("the packed ") + name + " " + part + " have shape " +
             Describe(tensor.shape) + ", but the attributes need " + Describe(expected));
      }
      return tensor;
    };
    Matrix matrix{Type::kUndefined, depth, nullptr, nullptr, nullptr, block_size_, nullptr};
    if (format_.four_bit) {
      const size_t blocks = CeilDiv(depth, block_size_);
      matrix.weights = read("weights", {blocks * block_size_ / kDepthStep, kPanelColumns, 4}).data;
      const Tensor scales = read("scales", {blocks, kPanelColumns});
      matrix.type = scales.type;
      matrix.scales = scales.data;
      if (format_.zero_points) {
        matrix.zero_points = static_cast<const uint8_t*>(
            read("zero points", {CeilDiv(blocks, 2), kPanelColumns}).data);
      }
    } else {
      const Tensor weights = read("weights", {RoundUp(depth, kDepthStep), kPanelColumns});
      matrix.type = weights.type;
      matrix.weights = weights.data;
    }
    matrix.bias = static_cast<const float*>(read("biases", {kPanelColumns}).data);
    return matrix;
  }

  WeightFormat format_;
  Plan plan_;
  size_t block_size_;
  Mlp mlp_;
};

std::vector<Type> InputTypes(const WeightFormat& format, Type x, Type gate_value, Type down) {
  std::vector<Type> types = {x};
  for (const Type stored : {gate_value, down}) {
    if (format.four_bit) types.push_back(Type::kUint8);
    types.push_back(stored);
    if (format.zero_points) types.push_back(Type::kUint8);
    types.push_back(Type::kFloat32);
  }
  return types;
}

}  // namespace

// ONNX Runtime widens a node's float16 inputs, weights included, if its name has a kernel for
// the widened types. So 16-bit storage has names of its own, which never mix the two 16-bit types.
void AddMlpOps(std::vector<OpDefinition>& ops) {
  for (const Type gate_value : kFloatTypes) {
    for (const Type down : kFloatTypes) {
      const int narrow = (gate_value != Type::kFloat32) + (down != Type::kFloat32);
      if (narrow == 2 && gate_value != down) continue;
      for (const GateDefinition& gate : kGates) {
        for (const WeightFormat& format : kFormats) {
          for (const Type x : kFloatTypes) {
            ops.push_back({std::string(gate.name) + "MLP" + format.suffix + (narrow ? "Half" : ""),
                           InputTypes(format, x, gate_value, down), x, OutputShape::kLastIsWidth,
                           false, Creator<GatedMlp>(gate.gate, format)});
          }
        }
      }
    }
  }
}

}  // namespace glufuse
