// Passes the shapes that an op's rule gives on to ONNX Runtime's planner.
//
// The C API cannot say "unknown". It would record an unnamed dimension as a literal -1 and an
// unknown rank as a scalar, and fold later Shape nodes to that. So nothing is set unless the rank
// is above 0 and every dimension is known or named.
#include <algorithm>

#include "ort/host.h"

namespace glufuse::ort {
namespace {

class Inference final : public ShapeContext {
 public:
  Inference(const Runtime& runtime, InferContext* context) : runtime_(runtime), context_(context) {}

  Type InputType(size_t index) const { return runtime_.TypeOf(Input(index)); }

  SymbolicShape InputShape(size_t index) const override {
    const TensorInfo* info = Input(index);
    const Shape sizes = runtime_.ShapeOf(info);
    std::vector<const char*> names(sizes.size(), "");
    runtime_.Check(runtime_.GetSymbolicDimensions(info, names.data(), names.size()));
    return {sizes, {names.begin(), names.end()}};
  }

  std::optional<int64_t> FindInt(const std::string& name) const override {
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

  void SetOutput(size_t index, Type type, const SymbolicShape& shape) const {
    std::vector<const char*> names;
    for (size_t axis = 0; axis < shape.sizes.size(); ++axis) {
      if (shape.sizes[axis] < 0 && shape.names[axis].empty()) return;
      names.push_back(shape.names[axis].c_str());
    }
    TensorInfo* info = nullptr;
    runtime_.Check(runtime_.CreateTensorTypeAndShapeInfo(&info));
    const Owned<TensorInfo> owned(info, runtime_.ReleaseTensorTypeAndShapeInfo);
    runtime_.Check(runtime_.SetTensorElementType(info, int(type)));
    runtime_.Check(runtime_.SetDimensions(info, shape.sizes.data(), shape.sizes.size()));
    runtime_.Check(runtime_.SetSymbolicDimensions(info, names.data(), names.size()));
    runtime_.Check(runtime_.ShapeInferContext_SetOutputTypeShape(context_, index, info));
  }

 private:
  // The context keeps ownership of the result.
  const TensorInfo* Input(size_t index) const {
    size_t count = 0;
    TensorInfo* info = nullptr;
    runtime_.Check(runtime_.ShapeInferContext_GetInputCount(context_, &count));
    if (index < count) {
      runtime_.Check(runtime_.ShapeInferContext_GetInputTypeShape(context_, index, &info));
    }
    if (!info) Fail("input " + std::to_string(index) + " is missing");
    return info;
  }

  const Runtime& runtime_;
  InferContext* context_;
};

}  // namespace

void InferOutputs(const Runtime& runtime, const OpDefinition& op, InferContext* context) {
  const Inference node(runtime, context);
  if (node.InputShape(0).sizes.empty()) return;
  const std::vector<Signature>& signatures = op.schema.signatures;
  const Type first_type = node.InputType(0);
  const auto signature =
      std::find_if(signatures.begin(), signatures.end(),
                   [=](const Signature& s) { return s.inputs[0] == first_type; });
  if (signature == signatures.end()) return;
  // The C API does not tell how many outputs a node has, and setting one that it lacks is not safe.
  // So only the outputs that the schema guarantees get a shape.
  size_t outputs = signature->outputs.size();
  if (op.schema.outputs != Variadic::kNo) outputs += size_t(MinRepeats(signature->outputs)) - 1;
  for (size_t i = 0; i < outputs; ++i) {
    if (const auto shape = op.output_shape(node, i))
      node.SetOutput(i, signature->outputs[i], *shape);
  }
}

}  // namespace glufuse::ort
