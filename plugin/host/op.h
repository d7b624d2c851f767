// What an op offers to the runtime that hosts it.
#pragma once

#include <memory>

#include "host/host.h"
#include "kernels/dispatch.h"

namespace glufuse {

// Concurrent runs share one kernel, so it holds no scratch.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void Run(Context& context) const = 0;
};

enum class OutputShape {
  kSameAsInputs,
  kHalvedAxis,   // attribute `axis`
  kLastIsWidth,  // attribute `output_size`
  kProjected,    // attributes `width_0`, `width_1`, ..., of which the last are the outputs'
  kEmbedded,     // attribute `depth_0`
  kAllReduced,   // attribute `keepdims`
  kUnstated,     // the pass writes what it has proved into the model
};

// An input and an output that the kernel can take as one buffer, if they are equally large.
struct InPlace {
  size_t input, output;
};

// One name with one combination of types.
struct OpDefinition {
  bool AllowsInPlace(size_t input, size_t output) const;

  std::string name;
  std::vector<Type> inputs;
  std::vector<Type> outputs;
  OutputShape output_shape;
  std::vector<InPlace> in_place;
  std::function<std::unique_ptr<Kernel>(const Attributes&, const InstructionSet&)> create;
};

// Makes an Op from these arguments followed by the node's attributes and the instruction set.
template <class Op, class... Arguments>
auto Creator(Arguments... arguments) {
  return [=](const Attributes& attributes, const InstructionSet& set) {
    return std::make_unique<Op>(arguments..., attributes, set);
  };
}

const std::vector<OpDefinition>& AllOps();

void AddElementwiseOps(std::vector<OpDefinition>& ops);
void AddLinearOps(std::vector<OpDefinition>& ops);
void AddMlpOps(std::vector<OpDefinition>& ops);
void AddMlpAliases(std::vector<OpDefinition>& ops);
void AddEmbeddingOps(std::vector<OpDefinition>& ops);
void AddAttentionOps(std::vector<OpDefinition>& ops);
void AddGroupQueryOps(std::vector<OpDefinition>& ops);
void AddConvolutionOps(std::vector<OpDefinition>& ops);
void AddPoolingOps(std::vector<OpDefinition>& ops);
void AddCumSumOps(std::vector<OpDefinition>& ops);
void AddXorSumOps(std::vector<OpDefinition>& ops);

constexpr Type kFloatTypes[] = {Type::kFloat32, Type::kFloat16, Type::kBfloat16};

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
