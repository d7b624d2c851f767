// Output shapes for ONNX Runtime's planner. The C API cannot say "unknown": it would record an
// unnamed dimension as a literal -1 and an unknown rank as a scalar, and fold later Shape nodes to
// that. So nothing is set unless the rank is above 0 and every dimension is known or named.
#include "ort/host.h"

namespace glufuse::ort {
namespace {

struct SymbolicShape {
  Shape sizes;  // negative where unknown
  std::vector<std::string> names;

  void Fix(size_t axis, int64_t size) {
    sizes[axis] = size;
    names[axis].clear();
  }
};

class Inference {
 public:
  Inference(const Runtime& runtime, InferContext* context) : runtime_(runtime), context_(context) {}

  // A name serves all its types with one function, so the type comes from the node's input.
  void Run(const OpDefinition& op) const {
    std::optional<SymbolicShape> shape = OutputShapeOf(op);
    if (!shape) return;
    std::vector<const char*> names;
    for (size_t axis = 0; axis < shape->sizes.size(); ++axis) {
      if (shape->sizes[axis] < 0 && shape->names[axis].empty()) return;
      names.push_back(shape->names[axis].c_str());
    }
    const bool reduces = op.output_shape == OutputShape::kAllReduced;
    TensorInfo* info = nullptr;
    runtime_.Check(runtime_.CreateTensorTypeAndShapeInfo(&info));
    const Owned<TensorInfo> owned(info, runtime_.ReleaseTensorTypeAndShapeInfo);
    runtime_.Check(
        runtime_.SetTensorElementType(info, int(reduces ? op.output : runtime_.TypeOf(Input(0)))));
    runtime_.Check(runtime_.SetDimensions(info, shape->sizes.data(), shape->sizes.size()));
    runtime_.Check(runtime_.SetSymbolicDimensions(info, names.data(), names.size()));
    runtime_.Check(runtime_.ShapeInferContext_SetOutputTypeShape(context_, 0, info));
  }

 private:
  std::optional<SymbolicShape> OutputShapeOf(const OpDefinition& op) const {
    SymbolicShape shape = InputShape(0);
    const size_t rank = shape.sizes.size();
    if (rank == 0) return {};
    switch (op.output_shape) {
      case OutputShape::kSameAsInputs: {
        const SymbolicShape last = InputShape(op.inputs.size() - 1);
        if (last.sizes != shape.sizes || last.names != shape.names) return {};
        return shape;
      }
      case OutputShape::kHalvedAxis: {
        const std::optional<int64_t> attribute = IntAttribute("axis");
        if (!attribute) return {};
        const size_t axis = NormalizeAxis(*attribute, shape.sizes);
        if (shape.sizes[axis] < 0) return {};
        shape.Fix(axis, shape.sizes[axis] / 2);
        return shape;
      }
      case OutputShape::kLastIsWidth:
        shape.Fix(rank - 1, IntAttribute("output_size").value_or(-1));
        return shape;
      case OutputShape::kAllReduced:
        if (IntAttribute("keepdims") != 1 || InputShape(1).sizes.size() != rank) return {};
        for (size_t axis = 0; axis < rank; ++axis) shape.Fix(axis, 1);
        return shape;
    }
    return {};
  }

  // The context keeps ownership.
  const TensorInfo* Input(size_t index) const {
    TensorInfo* info = nullptr;
    runtime_.Check(runtime_.ShapeInferContext_GetInputTypeShape(context_, index, &info));
    if (!info) Fail("input " + std::to_string(index) + " is missing");
    return info;
  }

  SymbolicShape InputShape(size_t index) const {
    const TensorInfo* info = Input(index);
    const Shape sizes = runtime_.ShapeOf(info);
    std::vector<const char*> names(sizes.size(), "");
    runtime_.Check(runtime_.GetSymbolicDimensions(info, names.data(), names.size()));
    return {sizes, {names.begin(), names.end()}};
  }

  std::optional<int64_t> IntAttribute(const char* name) const {
    const Attribute* attribute = nullptr;
    int64_t value = 0;
    size_t size = 0;
    const bool found =
        runtime_.Succeeded(runtime_.ShapeInferContext_GetAttribute(context_, name, &attribute)) &&
        attribute &&
        runtime_.Succeeded(
            runtime_.ReadOpAttr(attribute, kIntAttribute, &value, sizeof value, &size));
    return found ? std::optional(value) : std::nullopt;
  }

  const Runtime& runtime_;
  InferContext* context_;
};

}  // namespace

void InferOutput(const Runtime& runtime, const OpDefinition& op, InferContext* context) {
  Inference(runtime, context).Run(op);
}

}  // namespace glufuse::ort
