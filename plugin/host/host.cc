#include "host/host.h"

#include <algorithm>
#include <cmath>

namespace glufuse {

int64_t Attributes::Int(const std::string& name, int64_t min, int64_t max) const {
  const std::optional<int64_t> value = FindInt(name);
  if (!value) Fail("the integer attribute '" + name + "' is missing");
  if (*value < min || *value > max) {
    Fail("attribute '" + name + "' is " + std::to_string(*value) + ", but must be from " +
         std::to_string(min) + " to " + std::to_string(max));
  }
  return *value;
}

float Attributes::Finite(const std::string& name) const {
  const std::optional<float> value = FindFloat(name);
  if (!value || !std::isfinite(*value)) Fail("attribute '" + name + "' must be a finite float");
  return *value;
}

size_t Attributes::OneOf(const std::string& name, const std::vector<std::string>& choices) const {
  const auto found = std::find(choices.begin(), choices.end(), FindString(name));
  if (found != choices.end()) return size_t(found - choices.begin());
  std::string text;
  for (const std::string& choice : choices) text += (text.empty() ? "" : ", ") + choice;
  Fail("attribute '" + name + "' must be one of the strings " + text);
}

std::vector<double> Attributes::Values(const std::string& name, Type type, size_t count) const {
  const std::optional<std::vector<double>> values = FindTensor(name, type);
  if (!values || values->size() != count ||
      std::any_of(values->begin(), values->end(), [](double x) { return std::isnan(x); })) {
    Fail("attribute '" + name + "' must be a tensor of " + std::to_string(count) +
         (type == Type::kFloat32 ? " float32" : " int64") + (count == 1 ? " number" : " numbers"));
  }
  return *values;
}

int64_t Attributes::Choice(const std::string& name, int64_t max) const {
  const double value = Values(name, Type::kInt64, 1)[0];
  if (value < 0 || value > double(max)) Fail("attribute '" + name + "' is out of range");
  return int64_t(value);
}

size_t ElementCount(const Shape& shape, size_t first_axis, size_t end_axis) {
  size_t count = 1;
  for (size_t axis = first_axis; axis < shape.size() && axis < end_axis; ++axis) {
    count *= size_t(shape[axis]);
  }
  return count;
}

void RequireShape(const Tensor& tensor, const Shape& shape, const char* name) {
  if (tensor.shape == shape) return;
  Fail(std::string("the shape of ") + name + " is " + Describe(tensor.shape) + ", but must be " +
       Describe(shape));
}

const float* FloatsOfShape(const Tensor& tensor, const Shape& shape, const char* name) {
  RequireShape(tensor, shape, name);
  return static_cast<const float*>(tensor.data);
}

size_t NormalizeAxis(int64_t axis, const Shape& shape) {
  const int64_t rank = int64_t(shape.size());
  if (axis < -rank || axis >= rank) {
    Fail("axis " + std::to_string(axis) + " is outside the input's shape " + Describe(shape));
  }
  return size_t(axis < 0 ? axis + rank : axis);
}

std::string Describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "[" + text + "]";
}

std::string Describe(Type type) {
  constexpr std::pair<Type, const char*> kNames[] = {
      {Type::kFloat32, "float32"}, {Type::kFloat16, "float16"}, {Type::kBfloat16, "bfloat16"},
      {Type::kUint8, "uint8"},     {Type::kInt16, "int16"},     {Type::kInt32, "int32"},
      {Type::kInt64, "int64"},     {Type::kBool, "bool"}};
  for (const auto& [known, name] : kNames) {
    if (type == known) return name;
  }
  return "of ONNX type " + std::to_string(int(type));
}

}  // namespace glufuse
