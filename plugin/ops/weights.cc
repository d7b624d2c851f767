#include "ops/weights.h"

namespace glufuse {

StoredInput::StoredInput(const Attributes& attributes, size_t index, std::string name, Shape shape)
    : index_(index), name_(std::move(name)), shape_(std::move(shape)) {
  if (const std::optional<Tensor> constant = attributes.ConstantInput(index)) {
    Checked(*constant);
    is_checked_ = true;
  }
}

const void* StoredInput::Read(Context& context) const {
  return is_checked_ ? context.InputData(index_) : Checked(context.Input(index_));
}

const void* StoredInput::Checked(const Tensor& tensor) const {
  if (tensor.shape == shape_) return tensor.data;
  Fail("the packed " + name_ + " have shape " + Describe(tensor.shape) +
       ", but the attributes need " + Describe(shape_));
}

StoredMatrix::Description StoredMatrix::Describe(const Attributes& attributes, size_t number,
                                                 size_t first_input, Type type) {
  const std::string end = "_" + std::to_string(number);
  const int64_t depth = attributes.Int("depth" + end, 1, kMaxWidth);
  const int64_t width = attributes.Int("width" + end, 1, kMaxWidth);
  const std::vector<double> shape = {double(depth), double(width)};
  if (attributes.Values("shape" + end, Type::kInt64, 2) != shape) {
    Fail("attribute 'shape" + end + "' disagrees with depth" + end + " and width" + end);
  }
  return {"matrix " + std::to_string(number), first_input, type, size_t(depth), size_t(width)};
}

StoredMatrix::Description StoredMatrix::DescribeProjection(const Attributes& attributes,
                                                           size_t number, size_t first_input,
                                                           Type type) {
  const std::string end = "_" + std::to_string(number);
  Description description = Describe(attributes, number, first_input, type);
  description.scale = attributes.Float("scale" + end);
  if (attributes.Int("biased" + end, 0, 1)) description.bias_shape = {int64_t(description.width)};
  return description;
}

StoredMatrix::StoredMatrix(const Attributes& attributes, const Method& method,
                           const Description& description)
    : matrix_{}, position_(description.position), neighbours_(description.neighbours) {
  matrix_.method = &method;
  matrix_.depth = description.depth;
  matrix_.width = description.width;
  matrix_.first.type = description.type;
  matrix_.first.block_size = method.block_size;
  matrix_.scale = description.scale;
  matrix_.bias_stride = neighbours_ * kPanelColumns;
  size_t index = description.first_input;
  for (const Part& part : method.format.parts) {
    Shape shape = part.panel_shape(description.depth, method.block_size);
    const size_t bytes = ElementCount(shape) * (part.is_float ? SizeOf(description.type) : 1);
    if (parts_.empty()) {
      matrix_.depth_bytes = bytes / RoundUp(matrix_.depth, std::max(method.block_size, kDepthStep));
    }
    matrix_.part_strides[parts_.size()] = neighbours_ * bytes;
    if (neighbours_ > 1) shape.insert(shape.begin(), int64_t(neighbours_));
    shape.insert(shape.begin(), int64_t(matrix_.Panels()));
    parts_.emplace_back(attributes, index++, description.name + " " + part.name, shape);
  }
  if (!description.bias_shape.empty()) {
    bias_.emplace(attributes, index, description.name + " biases", description.bias_shape);
  }
}

Matrix StoredMatrix::Read(Context& context) const {
  Matrix matrix = matrix_;
  for (size_t part = 0; part < parts_.size(); ++part) {
    matrix.first.*matrix.method->format.parts[part].member =
        Offset(parts_[part].Read(context), position_ * matrix.part_strides[part] / neighbours_);
  }
  if (bias_) {
    matrix.bias = static_cast<const float*>(bias_->Read(context)) + position_ * kPanelColumns;
  }
  return matrix;
}

std::string Storage::Suffix() const {
  const bool has_float16 = std::count(types.begin(), types.end(), Type::kFloat16);
  return std::string(format->suffix) + (has_float16 ? "Half" : "");
}

std::vector<Type> Storage::Inputs(std::vector<Type> inputs, bool with_biases) const {
  for (const Type type : types) {
    for (const Part& part : format->parts) inputs.push_back(part.is_float ? type : Type::kUint8);
    if (with_biases) inputs.push_back(Type::kFloat32);
  }
  return inputs;
}

std::vector<Storage> AllStorages(size_t matrices) {
  std::vector<Storage> all;
  if (matrices == 0) {
    for (const Format& format : AllFormats()) all.push_back({&format, {}});
    return all;
  }
  for (const Storage& fewer : AllStorages(matrices - 1)) {
    for (const Type type : kFloatTypes) all.emplace_back(fewer).types.push_back(type);
  }
  return all;
}

}  // namespace glufuse
