// The elementwise ops: Swish, the GLUs with two inputs, and the GLUs with one packed input.
#include "activation/attributes.h"
#include "host/operands.h"
#include "host/registry.h"
#include "host/workers.h"
#include "kernels/activation/table.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(ActivationKernels, activation)

namespace {

class Swish : public Kernel {
 public:
  Swish(const Attributes& attributes, const InstructionSet& set)
      : kernels_(ActivationKernelsFor(set)),
        plan_(attributes),
        activation_(ReadActivation(ActivationKind::kSwish, attributes)) {}

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    void* y = context.Output(x.shape);
    const size_t count = ElementCount(x.shape), size = SizeOf(x.type);
    ForEachRange(context, count, Grain(count, 1, plan_.tile), [&](size_t begin, size_t end) {
      kernels_.swish(activation_, x.type, Offset(x.data, begin * size), Offset(y, begin * size),
                     end - begin, plan_.tile);
    });
  }

 private:
  const ActivationKernels& kernels_;
  Plan plan_;
  Activation activation_;
};

class Glu : public Kernel {
 public:
  Glu(ActivationKind kind, const Attributes& attributes, const InstructionSet& set)
      : kernels_(ActivationKernelsFor(set)),
        plan_(attributes),
        activation_(ReadActivation(kind, attributes)),
        type_(attributes.InputTypes()[0]) {
    if (type_ == Type::kFloat32) return;
    plan_.RequireWorkspace(plan_.tile * kActivations[size_t(kind)].scratch_per_element);
  }

  void Run(Context& context) const override {
    const Tensor gate = context.Input(0), value = context.Input(1);
    // ReLU on float32 needs no exponential and no conversion, so three of its elements count as one
    // when the work is divided.
    const size_t group =
        activation_.kind == ActivationKind::kRelu && type_ == Type::kFloat32 ? 3 : 1;
    Compute(context, Operands::Broadcast(gate.shape, value.shape), gate.data, value.data, group);
  }

 protected:
  void Compute(Context& context, const Operands& operands, const void* gates, const void* values,
               size_t group = 1) const {
    void* y = context.Output(operands.shape);
    const size_t total = ElementCount(operands.shape), size = SizeOf(type_), tile = plan_.tile;
    const size_t widened = type_ == Type::kFloat32 ? 0 : 2 * std::min(tile, total);
    WorkerScratch workers(context, widened * sizeof(float));
    const size_t grain = RoundUp(group * Grain(CeilDiv(total, group), 1, 1), tile);
    ForEachRange(context, total, grain, [&](size_t begin, size_t end) {
      workers.With([&](float* scratch) {
        const auto run = [&](const void* gate, const void* value, size_t out, size_t count) {
          kernels_.glu(activation_, {type_, operands.interleaved(), gate, value,
                                     Offset(y, out * size), count, tile, scratch});
        };
        operands.ForEachRun(gates, values, size, begin, end, run);
      });
    });
  }

 private:
  const ActivationKernels& kernels_;
  Plan plan_;
  Activation activation_;
  Type type_;
};

class PackedGlu : public Glu {
 public:
  PackedGlu(ActivationKind kind, const Attributes& attributes, const InstructionSet& set)
      : Glu(kind, attributes, set),
        axis_(attributes.Int("axis", INT32_MIN, INT32_MAX)),
        gate_(ReadSlice(attributes, "gate_slice")),
        value_(ReadSlice(attributes, "value_slice")) {}

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    const size_t axis = NormalizeAxis(axis_, x.shape);
    Compute(context, Operands::Slices(x.shape, axis, gate_, value_), x.data, x.data);
  }

 private:
  // Reads [start, end, axis, step], as Slice takes them, and returns [start, end, step].
  Shape ReadSlice(const Attributes& attributes, const char* name) const {
    const std::vector<double> slice = attributes.Values(name, Type::kInt64, 4);
    if (slice[2] != double(axis_)) Fail(std::string(name) + " disagrees with attribute 'axis'");
    const auto narrow = [](double x) { return int64_t(std::clamp(x, -0x1p53, 0x1p53)); };
    return {narrow(slice[0]), narrow(slice[1]), narrow(slice[3])};
  }

  int64_t axis_;
  Shape gate_, value_;
};

// Inputs of different shapes may broadcast, so the result's shape is then not certain.
std::optional<SymbolicShape> GluShape(const ShapeContext& node, size_t) {
  const SymbolicShape gate = node.InputShape(0);
  return gate == node.InputShape(1) ? std::optional(gate) : std::nullopt;
}

std::optional<SymbolicShape> PackedGluShape(const ShapeContext& node, size_t) {
  SymbolicShape shape = node.InputShape(0);
  const std::optional<int64_t> attribute = node.FindInt("axis");
  if (!attribute) return {};
  const size_t axis = NormalizeAxis(*attribute, shape.sizes);
  if (shape.sizes[axis] < 0) return {};
  shape.Set(axis, shape.sizes[axis] / 2);
  return shape;
}

}  // namespace

void RegisterActivation(Registry& registry) {
  registry.Add("Swish", {.schema = SameFloatSchema(1),
                         .output_shape = SameShapeAsInput,
                         .in_place = {{0, 0}},
                         .create = Creator<Swish>()});
  for (size_t row = 0; row < std::size(kActivations); ++row) {
    const std::string name = kActivations[row].glu;
    if (name.empty()) continue;
    registry.Add(name, {.schema = SameFloatSchema(2),
                        .output_shape = GluShape,
                        .in_place = {{0, 0}, {1, 0}},
                        .create = Creator<Glu>(ActivationKind(row))});
    registry.Add("Packed" + name, {.schema = SameFloatSchema(1),
                                   .output_shape = PackedGluShape,
                                   .create = Creator<PackedGlu>(ActivationKind(row))});
  }
}

}  // namespace glufuse
