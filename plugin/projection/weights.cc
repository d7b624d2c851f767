#include "projection/weights.h"

#include "host/options.h"

namespace glufuse {
namespace {

bool HasAnyFloatType(const Part& part) { return part.type == Type::kUndefined; }
Type TypeOf(const Part& part, Type floats) { return HasAnyFloatType(part) ? floats : part.type; }

// Returns the float type that a node has chosen for the matrix whose parts start at `first_input`.
Type FloatTypeOf(const Attributes& attributes, const Format& format, size_t first_input) {
  for (size_t i = 0; i < format.parts.size(); ++i) {
    if (HasAnyFloatType(format.parts[i]))
      return InputTypeAmong(attributes, first_input + i, FloatTypes());
  }
  return Type::kFloat32;
}

size_t ReadBlockSize(const Attributes& attributes, const Format& format, size_t number) {
  const std::vector<int64_t>& sizes = format.block_sizes;
  if (sizes.empty()) return 0;
  const std::string name = "block_size_" + std::to_string(number);
  const int64_t size = attributes.Int(name, sizes.front(), sizes.back());
  if (!std::count(sizes.begin(), sizes.end(), size)) {
    Fail(name + " must be one of " + Describe(Shape(sizes.begin(), sizes.end())));
  }
  return size_t(size);
}

const Coding& ReadCoding(const Attributes& attributes, const Format& format, size_t number) {
  if (format.block_sizes.empty()) return format.codings[0];
  const std::string name = "bits_" + std::to_string(number);
  const size_t bits = size_t(attributes.Int(name, 1, 8));
  for (const Coding& coding : format.codings) {
    if (coding.bits == bits) return coding;
  }
  Fail("attribute '" + name + "' is " + std::to_string(bits) + ", for which there is no kernel");
}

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

MatrixSpec MatrixSpec::Read(const Attributes& attributes, const Format* format, size_t number,
                            size_t first_input) {
  const std::string end = "_" + std::to_string(number);
  const int64_t K = attributes.Int("K" + end, 1, kMaxMatrixSize);
  const int64_t N = attributes.Int("N" + end, 1, kMaxMatrixSize);
  const std::vector<double> shape = {double(K), double(N)};
  if (attributes.Values("shape" + end, Type::kInt64, 2) != shape) {
    Fail("attribute 'shape" + end + "' disagrees with the matrix's K and N, " + Describe({K, N}));
  }
  return {"matrix " + std::to_string(number), format, number, first_input, size_t(K), size_t(N)};
}

StoredMatrix::StoredMatrix(const Attributes& attributes, const MatrixSpec& spec,
                           const RowEncoding& encoding, const InstructionSet& set)
    : matrix_{}, locate_(spec.locate) {
  const Format& format = *spec.format;
  const size_t block_size = ReadBlockSize(attributes, format, spec.number);
  const Coding& coding = ReadCoding(attributes, format, spec.number);
  const Decoder decoder = coding.decoder(set);
  matrix_.encoding = &encoding;
  matrix_.multiply = encoding.int8 ? encoding.int8->*coding.int8_microkernel : decoder.multiply;
  if (coding.digit_kernel && !encoding.int8) {
    matrix_.digits = set.integers->digits.*coding.digit_kernel;
  }
  matrix_.read_column = decoder.read_column;
  matrix_.K = spec.K;
  matrix_.N = spec.N;
  matrix_.type = FloatTypeOf(attributes, format, spec.first_input);
  matrix_.block_size = block_size ? block_size : size_t(kMaxMatrixSize);
  matrix_.bytes_per_k = kPanelColumns * (coding.bits ? coding.bits : 8 * SizeOf(matrix_.type)) / 8;
  matrix_.scale = spec.scale;
  matrix_.bias_stride = kPanelColumns;
  const Shape panel_axes =
      spec.panel_axes.empty() ? Shape{int64_t(matrix_.Panels())} : spec.panel_axes;
  size_t index = spec.first_input;
  for (const Part& part : format.parts) {
    Shape shape = part.panel_shape({spec.K, coding.bits, block_size});
    matrix_.part_strides[parts_.size()] = ElementCount(shape) * SizeOf(TypeOf(part, matrix_.type));
    shape.insert(shape.begin(), panel_axes);
    parts_.emplace_back(attributes, index++, spec.name + " " + part.name, shape);
  }
  if (!spec.bias_shape.empty()) {
    bias_.emplace(attributes, index, spec.name + " biases", spec.bias_shape);
  }
}

Matrix StoredMatrix::Read(Context& context) const {
  Matrix matrix = matrix_;
  for (size_t i = 0; i < parts_.size(); ++i) matrix.parts[i] = parts_[i].Read(context);
  if (bias_) matrix.bias = static_cast<const float*>(bias_->Read(context));
  if (locate_) locate_(matrix);
  return matrix;
}

const Format& ReadFormat(const Attributes& attributes) {
  std::vector<std::string> names;
  for (const Format& format : AllFormats()) names.push_back(format.name);
  return AllFormats()[attributes.OneOf("format", names)];
}

void AppendPartTypes(const Attributes& attributes, const Format& format,
                     std::vector<Type>& inputs) {
  const Type floats = FloatTypeOf(attributes, format, inputs.size());
  for (const Part& part : format.parts) inputs.push_back(TypeOf(part, floats));
}

std::vector<Type> WithWeightTypes(std::vector<Type> types) {
  const auto add = [&](Type type) {
    if (!std::count(types.begin(), types.end(), type)) types.push_back(type);
  };
  for (const Type type : FloatTypes()) add(type);
  for (const Format& format : AllFormats()) {
    for (const Part& part : format.parts) add(TypeOf(part, Type::kFloat32));
  }
  return types;
}

RowChoice ChooseRows(const Attributes& attributes, const Format& format, size_t matrices,
                     const InstructionSet& set) {
  if (!format.codings[0].int8_microkernel ||
      attributes.Int("accuracy_level", 0, kIntegerAccuracyLevel) != kIntegerAccuracyLevel) {
    return {format.rows(set)};
  }
  const char* option = FindOption(attributes, Effect::kFloatActivations);
  if (!option && format.is_from_dequantizer) {
    option = FindOption(attributes, Effect::kFloatBeforeDequantizer);
  }
  if (option) return {format.rows(set), option};
  for (size_t number = 0; number < matrices; ++number) {
    if (ReadBlockSize(attributes, format, number) == kFineGroupSize) return {FineInt8Rows(set)};
  }
  return {Int8Rows(set)};
}

}  // namespace glufuse
