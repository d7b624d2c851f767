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

  void Run(const OpDefinition& op, size_t output) const {
    std::optional<SymbolicShape> shape = OutputShapeOf(op, output);
    if (!shape) return;
    std::vector<const char*> names;
    for (size_t axis = 0; axis < shape->sizes.size(); ++axis) {
      if (shape->sizes[axis] < 0 && shape->names[axis].empty()) return;
      names.push_back(shape->names[axis].c_str());
    }
    // A name serves all its types with one function, so a float type comes from the node's input.
    const bool is_fixed =
        op.output_shape == OutputShape::kAllReduced || op.output_shape == OutputShape::kEmbedded;
    TensorInfo* info = nullptr;
    runtime_.Check(runtime_.CreateTensorTypeAndShapeInfo(&info));
    const Owned<TensorInfo> owned(info, runtime_.ReleaseTensorTypeAndShapeInfo);
    runtime_.Check(runtime_.SetTensorElementType(
        info, int(is_fixed ? op.outputs[0] : runtime_.TypeOf(Input(0)))));
    runtime_.Check(runtime_.SetDimensions(info, shape->sizes.data(), shape->sizes.size()));
    runtime_.Check(runtime_.SetSymbolicDimensions(info, names.data(), names.size()));
    runtime_.Check(runtime_.ShapeInferContext_SetOutputTypeShape(context_, output, info));
  }

 private:
  std::optional<SymbolicShape> OutputShapeOf(const OpDefinition& op, size_t output) const {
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
      case OutputShape::kProjected: {
        size_t matrices = op.outputs.size();
        while (IntAttribute("width_" + std::to_string(matrices))) ++matrices;
        const size_t number = matrices - op.outputs.size() + output;
        shape.Fix(rank - 1, IntAttribute("width_" + std::to_string(number)).value_or(-1));
        if (op.outputs.size() > 1 || IntAttribute("adds_residual") == 0) return shape;
        const SymbolicShape residual = InputShape(2);
        if (residual.sizes != shape.sizes || residual.names != shape.names) return {};
        return shape;
      }
      case OutputShape::kEmbedded:
        shape.sizes.push_back(IntAttribute("depth_0").value_or(-1));
        shape.names.emplace_back();
        return shape;
      case OutputShape::kAllReduced:
        if (IntAttribute("keepdims") != 1 || InputShape(1).sizes.size() != rank) return {};
        for (size_t axis = 0; axis < rank; ++axis) shape.Fix(axis, 1);
        return shape;
      case OutputShape::kUnstated:
        break;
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

  std::optional<int64_t> IntAttribute(const std::string& name) const {
    const Attribute* attribute = nullptr;
    int64_t value = 0;
    size_t size = 0;
    const bool found = runtime_.Succeeded(runtime_.ShapeInferContext_GetAttribute(
                           context_, name.c_str(), &attribute)) &&
                       attribute &&
                       runtime_.Succeeded(runtime_.ReadOpAttr(attribute, kIntAttribute, &value,
                                                              sizeof value, &size));
    return found ? std::optional(value) : std::nullopt;
  }

  const Runtime& runtime_;
  InferContext* context_;
};

}  // namespace

void InferOutput(const Runtime& runtime, const OpDefinition& op, InferContext* context) {
  for (size_t output = 0; output < op.outputs.size(); ++output) {
    Inference(runtime, context).Run(op, output);
  }
}

}  // namespace glufuse::ort
