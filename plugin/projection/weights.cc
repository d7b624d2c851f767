#include "projection/weights.h"

namespace glufuse {
namespace {

bool HasAnyFloatType(const Part& part) { return part.type == Type::kUndefined; }
Type TypeOf(const Part& part, Type floats) { return HasAnyFloatType(part) ? floats : part.type; }

}  // namespace

StoredInput::StoredInput(const Attributes& attributes, size_t index, std::string name, Shape shape)
    : index_(index), name_(std::move(name)), shape_(std::move(shape)) {
  if (const std::optional<Tensor> constant = attributes.ConstantInput(index)) {
    Checked(*constant);
    is_checked_ = true;
  }
}

const void* StoredInput::Read(Context& context) const {
  return is_checked_ ? context.ConstantData(index_) : Checked(context.Input(index_));
}

const void* StoredInput::Checked(const Tensor& tensor) const {
  if (tensor.shape == shape_) return tensor.data;
  Fail("the packed " + name_ + " have shape " + Describe(tensor.shape) +
       ", but the attributes need " + Describe(shape_));
}

StoredMatrix::Description StoredMatrix::Describe(const Attributes& attributes, size_t number,
                                                 size_t first_input, Type type) {
  const std::string end = "_" + std::to_string(number);
  const int64_t K = attributes.Int("depth" + end, 1, kMaxMatrixSize);
  const int64_t N = attributes.Int("width" + end, 1, kMaxMatrixSize);
  const std::vector<double> shape = {double(K), double(N)};
  if (attributes.Values("shape" + end, Type::kInt64, 2) != shape) {
    Fail("attribute 'shape" + end + "' disagrees with depth" + end + " and width" + end);
  }
  return {"matrix " + std::to_string(number), number, first_input, type, size_t(K), size_t(N)};
}

StoredMatrix::Description StoredMatrix::DescribeProjection(const Attributes& attributes,
                                                           size_t number, size_t first_input,
                                                           Type type) {
  const std::string end = "_" + std::to_string(number);
  Description description = Describe(attributes, number, first_input, type);
  description.scale = attributes.Scalar("scale" + end);
  if (attributes.Int("biased" + end, 0, 1)) description.bias_shape = {int64_t(description.N)};
  return description;
}

StoredMatrix::StoredMatrix(const Attributes& attributes, const RowEncoding& encoding,
                           const Format& named, const Description& description)
    : matrix_{}, position_(description.position), neighbours_(description.neighbours) {
  const auto [format, sizes] = ReadFormat(named, attributes, description.number, description.K);
  matrix_.encoding = &encoding;
  matrix_.format = format;
  matrix_.multiply = encoding.MicrokernelFor(*format);
  matrix_.K = description.K;
  matrix_.N = description.N;
  matrix_.type = description.type;
  matrix_.block_size = sizes.block_size ? sizes.block_size : size_t(kMaxMatrixSize);
  matrix_.bytes_per_k = kPanelColumns * (sizes.bits ? sizes.bits : 8 * SizeOf(matrix_.type)) / 8;
  matrix_.scale = description.scale;
  matrix_.bias_stride = neighbours_ * kPanelColumns;
  size_t index = description.first_input;
  for (const Part& part : format->parts) {
    Shape shape = part.panel_shape(sizes);
    const size_t bytes = ElementCount(shape) * SizeOf(TypeOf(part, description.type));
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
    matrix.parts[part] =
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
    for (const Part& part : format->parts) inputs.push_back(TypeOf(part, type));
    if (with_biases) inputs.push_back(Type::kFloat32);
  }
  return inputs;
}

std::vector<Storage> AllStorages(size_t matrices, const std::vector<Format>& formats) {
  std::vector<Storage> all;
  if (matrices == 0) {
    for (const Format& format : formats) {
      if (all.empty() || all.back().Suffix() != format.suffix) all.push_back({&format, {}});
    }
    return all;
  }
  for (const Storage& fewer : AllStorages(matrices - 1, formats)) {
    const std::vector<Part>& parts = fewer.format->parts;
    const bool varies = std::any_of(parts.begin(), parts.end(), HasAnyFloatType);
    for (const Type type : kFloatTypes) {
      if (varies || type == Type::kFloat32) all.emplace_back(fewer).types.push_back(type);
    }
  }
  return all;
}

}  // namespace glufuse
