// The 30 gated MLPs of format version 1. A name holds the activation and the format, and ends in
// "Half" if any weights or scales have 16 bits.
//
// The inputs are x, then the tensors and biases that the gate and the value share, and then those
// of the down projection. x and the result may have any float type.
#include "activation/attributes.h"
#include "legacy/family.h"
#include "legacy/translation.h"
#include "projection/mlp.h"

namespace glufuse {
namespace {

constexpr std::pair<const char*, ActivationKind> kStems[] = {
    {"SwiGLUMLP", ActivationKind::kSwish},
    {"ClampedSwiGLUMLP", ActivationKind::kClampedSwish},
    {"ReGLUMLP", ActivationKind::kRelu},
    {"GeGLUMLP", ActivationKind::kGelu},
    {"TanhGeGLUMLP", ActivationKind::kTanhGelu},
};
// Each suffix, with the current format that has the same bytes.
constexpr std::pair<const char*, const char*> kSuffixes[] = {
    {"", "float"}, {"Q4", "Q"}, {"Q4Z", "QZ"}};

struct Formats {
  explicit Formats(const std::string& current_name) {
    for (const Format& format : AllFormats()) {
      if (format.name == current_name) down = format;
    }
    if (!down.block_sizes.empty()) {
      down.block_sizes = {32, 64, 128};
      // The codes always had 4 bits, and so lack the axis that counts the halves of a byte.
      down.parts[0].panel_shape = [current = down.parts[0].panel_shape](const MatrixSizes& sizes) {
        Shape shape = current(sizes);
        shape.erase(shape.begin() + 1);
        return shape;
      };
      float_part = 1;
    }
    gate_and_value = down;
    for (Part& part : gate_and_value.parts) {
      part.panel_shape = [single = part.panel_shape](const MatrixSizes& sizes) {
        Shape shape = single(sizes);
        shape.insert(shape.begin(), {2});
        return shape;
      };
    }
  }

  size_t FirstDownInput() const { return 1 + gate_and_value.parts.size() + 1; }

  Format down = {};
  Format gate_and_value = {};  // A panel of the gate and a panel of the value alternate.
  size_t float_part = 0;       // The index of the part that may have any float type.
};

// Points a matrix at the gate's panels (0) or the value's (1).
template <size_t Position>
void Locate(Matrix& matrix) {
  for (size_t i = 0; i < kMaxParts && matrix.parts[i]; ++i) {
    matrix.parts[i] = Offset(matrix.parts[i], Position * matrix.part_strides[i] / 2);
  }
  matrix.bias += Position * kPanelColumns;
  matrix.bias_stride = 2 * kPanelColumns;
}

ProjectionSpec ReadSpec(const Attributes& attributes, ActivationKind kind, const Formats& formats) {
  const size_t inputs = size_t(attributes.Int("input_size", 1, kMaxMatrixSize));
  const size_t hidden = size_t(attributes.Int("hidden_size", 1, kMaxMatrixSize));
  const size_t outputs = size_t(attributes.Int("output_size", 1, kMaxMatrixSize));
  const std::vector<double> sizes = {double(inputs), double(hidden), double(outputs)};
  if (attributes.Values("sizes", Type::kInt64, sizes.size()) != sizes) {
    Fail("attribute 'sizes' disagrees with input_size, hidden_size and output_size");
  }
  // The biases are always present, and are cut into panels too.
  const auto panels = [](size_t N) { return int64_t(CeilDiv(N, kPanelColumns)); };
  const MatrixSpec gate = {.name = "gate_value",
                           .format = &formats.gate_and_value,
                           .number = 0,
                           .first_input = 1,
                           .K = inputs,
                           .N = hidden,
                           .scale = attributes.Scalar("gate_scale"),
                           .bias_shape = {panels(hidden), 2, kPanelColumns},
                           .locate = Locate<0>};
  MatrixSpec value = gate;
  value.scale = attributes.Scalar("value_scale");
  value.locate = Locate<1>;
  const MatrixSpec down = {.name = "down",
                           .format = &formats.down,
                           .number = 2,
                           .first_input = formats.FirstDownInput(),
                           .K = hidden,
                           .N = outputs,
                           .scale = attributes.Scalar("output_scale"),
                           .bias_shape = {panels(outputs), kPanelColumns}};
  return {{gate, value, down}, ReadActivation(kind, attributes)};
}

Signature Version1Types(const Attributes& attributes, const Formats& formats, bool is_half) {
  std::vector<Type> inputs = {InputTypeAmong(attributes, 0, FloatTypes())};
  for (const Format* format : {&formats.gate_and_value, &formats.down}) {
    AppendPartTypes(attributes, *format, inputs);
    inputs.push_back(kFloat);
  }
  const Type first = inputs[1 + formats.float_part];
  const Type second = inputs[formats.FirstDownInput() + formats.float_part];
  if (is_half != (first != kFloat || second != kFloat)) {
    Fail("the op's name must end in Half if and only if it stores 16-bit floats");
  }
  if (first != kFloat && second != kFloat && first != second) {
    Fail("the matrices mix float16 and bfloat16");
  }
  return {inputs, {inputs[0]}};
}

// x is declared on its own, so that the runtime infers the result's type from it.
Schema Float32Schema(const Formats& formats) {
  Schema schema = {.signatures = {}, .inputs = Variadic::kMixedTypes};
  const Type weights = formats.float_part ? Type::kUint8 : kFloat;
  for (const Type x : FloatTypes()) schema.signatures.push_back({{x, weights}, {x}});
  // This signature only admits float32 among the later inputs.
  if (weights != kFloat) schema.signatures.push_back({{kFloat, kFloat}, {kFloat}});
  return schema;
}

// If x is float16, ONNX Runtime widens all the node's float16 inputs on every run, provided that a
// signature fits the widened types. So the inputs are declared up to the last float part, and no
// signature has float32 for x and for both float parts.
Schema HalfSchema(const Formats& formats) {
  constexpr Type kAny = Type::kUndefined;
  constexpr Type kCombinations[][3] = {{kFloat, kHalf, kAny},   {kFloat, kBfloat, kAny},
                                       {kFloat, kFloat, kHalf}, {kFloat, kFloat, kBfloat},
                                       {kHalf, kAny, kAny},     {kBfloat, kAny, kAny}};
  Schema schema = {.signatures = {}, .inputs = Variadic::kMixedTypes};
  for (const auto& [x, first, second] : kCombinations) {
    std::vector<Type> inputs = {x};
    for (const Part& part : formats.down.parts)
      inputs.push_back(part.type == kAny ? first : part.type);
    inputs.push_back(kFloat);
    if (formats.float_part) inputs.push_back(Type::kUint8);
    inputs.push_back(second);
    schema.signatures.push_back({inputs, {x}});
  }
  return schema;
}

std::optional<SymbolicShape> Version1Shape(const ShapeContext& node, size_t) {
  return ProjectedShape(node, 2, /*takes_residual=*/false);
}

OpDefinition Define(ActivationKind kind, std::shared_ptr<const Formats> formats, bool is_half) {
  const OpDefinition op = {
      .schema = is_half ? HalfSchema(*formats) : Float32Schema(*formats),
      .node_types =
          [=](const Attributes& attributes) {
            return Version1Types(attributes, *formats, is_half);
          },
      .output_shape = Version1Shape,
      .create =
          [=](const Attributes& attributes, const InstructionSet& set) {
            return std::make_unique<Mlp>(ReadSpec(attributes, kind, *formats), attributes, set);
          },
  };
  // All the matrices have 4 bits, and share one block size.
  Translation translation = {.renamed_ints = {{"N_2", "output_size"}}};
  for (const std::string end : {"_0", "_1", "_2"}) {
    translation.ints["bits" + end] = 4;
    translation.renamed_ints["block_size" + end] = "block_size";
  }
  return Translated(op, translation);
}

}  // namespace

void AddVersion1Ops(Registry& registry) {
  for (const auto& [suffix, format] : kSuffixes) {
    const auto formats = std::make_shared<Formats>(format);
    for (const auto& [stem, kind] : kStems) {
      const std::string name = std::string(stem) + suffix;
      registry.Add(name, Define(kind, formats, /*is_half=*/false));
      registry.Add(name + "Half", Define(kind, formats, /*is_half=*/true));
    }
  }
}

}  // namespace glufuse
