// ReduceXorSum: the sum of a XOR b, as the runtime's own ReduceSum would give it.
#include <atomic>

#include "host/operands.h"
#include "host/workers.h"
#include "reductions/family.h"

namespace glufuse {
namespace {

class XorSum : public Kernel {
 public:
  XorSum(Type output, const Attributes& attributes, const InstructionSet& set)
      : kernels_(ReductionKernelsFor(set)),
        plan_(attributes),
        output_(output),
        sum_(output == Type::kInt16
                 ? Type(attributes.Int("sum_type", int(Type::kInt32), int(Type::kInt64)))
                 : output),
        keep_dimensions_(attributes.Int("keepdims", 0, 1)) {}

  void Run(Context& context) const override {
    const Tensor a = context.Input(0), b = context.Input(1);
    const Operands operands = Operands::Broadcast(a.shape, b.shape);
    const size_t total = ElementCount(operands.shape);
    std::atomic<int64_t> exact{0};
    const size_t grain =
        kAdditionsPerElement * Grain(CeilDiv(total, kAdditionsPerElement), 1, plan_.tile);
    ForEachRange(context, total, grain, [&](size_t begin, size_t end) {
      int64_t part = 0;
      const auto run = [&](const void* first, const void* second, size_t, size_t count) {
        part += kernels_.xor_sum(static_cast<const int16_t*>(first),
                                 static_cast<const int16_t*>(second), count, plan_.tile);
      };
      operands.ForEachRun(a.data, b.data, sizeof(int16_t), begin, end, run);
      exact += part;
    });
    int64_t sum = exact;
    if (sum_ == Type::kInt32) {
      sum = context.conventions().saturates_int32_sums
                ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX)
                : int32_t(uint32_t(sum));
    }
    void* y = context.Output(Shape(keep_dimensions_ ? operands.shape.size() : 0, 1));
    if (output_ == Type::kInt16) {
      *static_cast<int16_t*>(y) = int16_t(std::clamp<int64_t>(sum, INT16_MIN, INT16_MAX));
    } else if (output_ == Type::kInt32) {
      *static_cast<int32_t*>(y) = int32_t(sum);
    } else {
      *static_cast<int64_t*>(y) = sum;
    }
  }

 private:
  const ReductionKernels& kernels_;
  Plan plan_;
  Type output_, sum_;
  bool keep_dimensions_;
};

std::optional<SymbolicShape> XorSumShape(const ShapeContext& node, size_t) {
  const size_t rank = node.InputShape(0).sizes.size();
  if (node.FindInt("keepdims") != 1 || node.InputShape(1).sizes.size() != rank) return {};
  return SymbolicShape{Shape(rank, 1), std::vector<std::string>(rank)};
}

}  // namespace

OpDefinition XorSumOp(Type output) {
  const Signature types = {{Type::kInt16, Type::kInt16}, {output}};
  return {.schema = {.signatures = {types}},
          .output_shape = XorSumShape,
          .create = Creator<XorSum>(output)};
}

}  // namespace glufuse
