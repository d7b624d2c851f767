// What an op offers to the runtime that hosts it.
#pragma once

#include <memory>

#include "host/host.h"
#include "host/shape_rule.h"
#include "kernels/dispatch.h"

namespace glufuse {

// Concurrent runs share one kernel, so it holds no scratch.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void Run(Context& context) const = 0;
};

struct Signature {
  std::vector<Type> inputs, outputs;
};

// Whether the last input or output of a signature stands for any number of them.
enum class Variadic { kNo, kSameType, kMixedTypes };

// How an op is declared to the runtime, which registers one kernel for each signature.
//
// ONNX Runtime builds these declarations again for every session, so they should be short. Each
// name, signature and declared input or output adds microseconds. Type::kUndefined accepts any
// type, but costs as much as six signatures.
struct Schema {
  std::vector<Signature> signatures;
  Variadic inputs = Variadic::kNo;
  Variadic outputs = Variadic::kNo;
};

// The cheapest schema: any number of inputs of these types, and any number of outputs of one type.
// ONNX Runtime lets a type through if any signature has it, and picks the kernel by the first input
// alone. So unless that input is float16, it never widens a node's float16 inputs to float32.
Schema VariadicSchema(const std::vector<Type>& input_types, Type output_type);

// For an op whose inputs and outputs are all float32.
inline Schema Float32Schema() { return VariadicSchema({Type::kFloat32}, Type::kFloat32); }
inline Signature Float32Signature(size_t inputs, size_t outputs) {
  return {std::vector(inputs, Type::kFloat32), std::vector(outputs, Type::kFloat32)};
}

// An input and an output that the kernel can take as one buffer, if they are equally large.
struct InPlace {
  size_t input, output;
};

struct OpDefinition {
  bool AllowsInPlace(size_t input, size_t output) const;
  // Returns the types of a node's inputs and outputs. Fails unless the node has exactly such
  // inputs, so `create` can rely on them.
  Signature CheckInputs(const Attributes& attributes) const;

  Schema schema;
  // Works out which types a node must have. Only an op with a variadic schema needs this.
  std::function<Signature(const Attributes&)> node_types = {};
  // Without a rule, the runtime knows only the shapes that the pass wrote into the model.
  ShapeRule output_shape = {};
  std::vector<InPlace> in_place = {};
  std::function<std::unique_ptr<Kernel>(const Attributes&, const InstructionSet&)> create = {};
};

// Fails unless a node's inputs or outputs have the expected types. `what` is "input" or "output".
void RequireTypes(const std::vector<Type>& actual, const std::vector<Type>& expected,
                  const std::string& what);

// Returns the type of a node's input if it is among `allowed`, and otherwise the first of those.
// An op's node_types uses it where the node has a choice.
Type InputTypeAmong(const Attributes& attributes, size_t index, const std::vector<Type>& allowed);

// Returns a `create` function that constructs an Op from these arguments, followed by the node's
// attributes and the instruction set.
template <class Op, class... Arguments>
auto Creator(Arguments... arguments) {
  return [=](const Attributes& attributes, const InstructionSet& set) {
    return std::make_unique<Op>(arguments..., attributes, set);
  };
}

inline std::vector<Type> FloatTypes() { return {Type::kFloat32, Type::kFloat16, Type::kBfloat16}; }

// A schema whose inputs and one output all have the same float type.
Schema SameFloatSchema(size_t inputs);

// No plan goes beyond these, and sizes within them cannot overflow when multiplied.
constexpr int64_t kMaxTile = int64_t{1} << 24;
constexpr int64_t kMaxWorkspace = int64_t{1} << 30;

// The limits that every node states.
struct Plan {
  explicit Plan(const Attributes& attributes);
  void RequireWorkspace(size_t bytes) const;

  size_t tile;
  size_t workspace_bytes;
};

}  // namespace glufuse
