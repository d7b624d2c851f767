// What an op needs from the runtime that hosts it, and what it offers in return.
// Ops report every problem by throwing.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/dispatch.h"

namespace glufuse {

using Shape = std::vector<int64_t>;

struct Tensor {
  Type type;
  Shape shape;
  const void* data;
};

class Attributes {
 public:
  virtual ~Attributes() = default;
  virtual std::optional<int64_t> FindInt(const char* name) const = 0;
  // The values of a tensor attribute, if it has this type and at most a few elements.
  virtual std::optional<std::vector<double>> FindTensor(const char* name, Type type) const = 0;

  int64_t Int(const char* name, int64_t least, int64_t most) const;
  std::vector<double> Values(const char* name, Type type, size_t count) const;
  float Float(const char* name) const { return float(Values(name, Type::kFloat32, 1)[0]); }
};

// One run of one node. Allocate and Free may be called from any task.
class Context {
 public:
  virtual ~Context() = default;
  virtual Tensor Input(size_t index) = 0;
  virtual void* Output(const Shape& shape) = 0;
  virtual void* Allocate(size_t bytes) = 0;
  virtual void Free(void* block) noexcept = 0;
  virtual void ParallelFor(size_t tasks, const std::function<void(size_t)>& task) = 0;
  // Whether the runtime's own ReduceSum clamps an int32 sum that overflows, or lets it wrap.
  virtual bool SaturatesInt32Sums() const = 0;
};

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
  kAllReduced,   // attribute `keepdims`
};

// One name with one combination of types.
struct OpDefinition {
  std::string name;
  std::vector<Type> inputs;
  Type output;
  OutputShape output_shape;
  bool in_place;  // the output may share the first input's memory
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
void AddMlpOps(std::vector<OpDefinition>& ops);
void AddCumSumOps(std::vector<OpDefinition>& ops);
void AddXorSumOps(std::vector<OpDefinition>& ops);

constexpr Type kFloatTypes[] = {Type::kFloat32, Type::kFloat16, Type::kBfloat16};

size_t SizeOf(Type type);
size_t ElementCount(const Shape& shape, size_t first_axis = 0, size_t end_axis = SIZE_MAX);
size_t NormalizeAxis(int64_t axis, const Shape& shape);
std::string Describe(const Shape& shape);

[[noreturn]] inline void Fail(const std::string& cause) { throw std::invalid_argument(cause); }

constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t RoundUp(size_t a, size_t step) { return CeilDiv(a, step) * step; }

inline const void* Offset(const void* data, size_t bytes) {
  return static_cast<const char*>(data) + bytes;
}
inline void* Offset(void* data, size_t bytes) { return static_cast<char*>(data) + bytes; }

}  // namespace glufuse
