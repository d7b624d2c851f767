// The names of format version 2 that pools have replaced. Such a name tells the node's format and
// its number of matrices or images. It ends in "Half" if any input is float16.
#include <algorithm>

#include "attention/family.h"
#include "attention/group_query.h"
#include "conv/family.h"
#include "legacy/family.h"
#include "legacy/translation.h"
#include "projection/family.h"

namespace glufuse {
namespace {

struct StoredFormat {
  const char* suffix;
  const char* name;
  std::vector<Type> types;  // The types of its tensors in a name without "Half".
  bool has_half;
  bool has_embedding;
};

std::vector<StoredFormat> StoredFormats() {
  const std::vector<Type> quantized = {kFloat, kBfloat, Type::kUint8};
  return {
      {"", "float", {kFloat, kBfloat}, true, true},
      {"Q", "Q", quantized, true, true},
      {"QZ", "QZ", quantized, true, true},
      {"QF", "QF", quantized, true, false},
      {"DQ", "DQ", quantized, true, false},
      {"I16", "I16", {kFloat, Type::kInt16}, false, true},
  };
}

std::vector<Type> Joined(std::vector<Type> first, const std::vector<Type>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Adds a name whose inputs have these types, and whose outputs are exactly these.
void Add(Registry& registry, const std::string& name, OpDefinition op,
         const Translation& translation, const std::vector<Type>& input_types,
         const std::vector<Type>& outputs = {kFloat}) {
  op.schema = {.signatures = {}, .inputs = Variadic::kMixedTypes};
  for (const Type type : input_types) op.schema.signatures.push_back({{type}, outputs});
  const bool is_half = std::count(input_types.begin(), input_types.end(), kHalf);
  op.node_types = [is_half, current = op.node_types](const Attributes& attributes) {
    const Signature types = current(attributes);
    const bool has_half = std::count(types.inputs.begin(), types.inputs.end(), kHalf);
    if (has_half != is_half)
      Fail("the op's name must end in Half if and only if it stores float16");
    return types;
  };
  registry.Add(name, Translated(op, translation));
}

Translation ProjectionTranslation(const char* format, int64_t matrices) {
  Translation translation = {
      .ints = {{"matrices", matrices}},
      .strings = {{"format", format}},
      .tensor_ints = {"normalizes"},
      .activation_codes = {"none", "Swish", "ClampedSwish", "ReLU", "GELU", "TanhGELU"},
  };
  for (int64_t i = 0; i < matrices; ++i) {
    translation.renamed_ints["K_" + std::to_string(i)] = "depth_" + std::to_string(i);
    translation.renamed_ints["N_" + std::to_string(i)] = "width_" + std::to_string(i);
  }
  return translation;
}

void AddProjections(Registry& registry) {
  const OpDefinition linear = LinearOp(), mlp = MlpOp(), embedding = EmbeddingOp();
  const std::vector<Type> indices = {Type::kInt64, Type::kInt32};
  for (const StoredFormat& format : StoredFormats()) {
    const auto add = [&](const std::string& stem, const OpDefinition& op, int64_t matrices,
                         size_t output_count, const std::vector<Type>& types) {
      const Translation translation = ProjectionTranslation(format.name, matrices);
      const std::vector<Type> outputs(output_count, kFloat);
      const std::string name = stem + format.suffix;
      Add(registry, name, op, translation, types, outputs);
      if (format.has_half)
        Add(registry, name + "Half", op, translation, Joined(types, {kHalf}), outputs);
    };
    add("Linear", linear, 1, 1, format.types);
    add("Linear2", linear, 2, 2, format.types);
    add("Linear3", linear, 3, 3, format.types);
    add("MLP", mlp, 2, 1, format.types);
    add("GatedMLP", mlp, 3, 1, format.types);
    if (format.has_embedding) add("TiedEmbedding", embedding, 1, 1, Joined(indices, format.types));
  }
  const Translation table = ProjectionTranslation("table", 1);
  Add(registry, "Embedding", embedding, table, Joined(indices, {kBfloat}));
  Add(registry, "EmbeddingHalf", embedding, table, Joined(indices, {kHalf}));
}

void AddAttention(Registry& registry) {
  const OpDefinition op = AttentionOp();
  const std::vector<Type> types = {kFloat, Type::kBool};
  Translation translation = {
      .ints = {{"has_cache", 0}},
      .tensor_ints = {"causal", "guard", "has_keep", "is_capped"},
  };
  Add(registry, "Attention", op, translation, types);
  translation.ints["has_cache"] = 1;
  Add(registry, "CachedAttention", op, translation, types, {kFloat, kFloat, kFloat});
  Add(registry, "CachedAttentionHalf", op, translation, Joined(types, {kHalf}),
      {kFloat, kHalf, kHalf});
}

void AddGroupQuery(Registry& registry, Type type, bool is_packed, bool is_rotary) {
  std::string name = is_packed ? "PackedGroupQueryAttention" : "GroupQueryAttention";
  name += is_rotary ? "Rotary" : "";
  name += type == kHalf ? "Half" : "";
  const size_t past_key = is_packed ? 1 : 3;
  GroupQueryForm form = {.past_key = past_key, .seqlens_k = past_key + 2};
  if (!is_packed) form.key = 1;
  if (is_rotary) form.cosines = past_key + 4;
  std::vector<Type> inputs(form.seqlens_k, type);
  inputs.insert(inputs.end(), 2, Type::kInt32);
  inputs.insert(inputs.end(), is_rotary ? 2 : 0, type);
  const Signature types = {inputs, {type, type, type}};
  const auto create = [=](const Attributes& attributes, const InstructionSet& set) {
    return CreateGroupQuery(form, attributes, set);
  };
  registry.Add(name, {.schema = VariadicSchema({type, Type::kInt32}, type),
                      .node_types = [=](const Attributes&) { return types; },
                      .in_place = {{past_key, 1}, {past_key + 1, 2}},
                      .create = create});
}

// These ops store their weights as ONNX's Conv does, with a scale for each filter beside them.
Filters PackScaledFilters(const Tensor& weights, const Tensor& scales, const Window& window) {
  const Shape& shape = weights.shape;
  if (shape.size() != 4 || ElementCount(shape) == 0 || size_t(shape[2]) != window.y.kernel ||
      size_t(shape[3]) != window.x.kernel) {
    Fail("weights of the shape " + Describe(shape) + " do not fit the attributes");
  }
  const float* factors = FloatsOfShape(scales, {shape[0], 1, 1, 1}, "scales");
  const float* from = static_cast<const float*>(weights.data);
  Filters filters{size_t(shape[0]), size_t(shape[1]), window.Area()};
  float* panels = filters.Allocate();
  for (size_t column = 0; column < filters.columns; ++column) {
    for (size_t channel = 0; channel < filters.channels; ++channel) {
      for (size_t tap = 0; tap < filters.area; ++tap) {
        const size_t row = filters.IndexOf(column / kPanelColumns, tap, channel);
        panels[row + column % kPanelColumns] = *from++ * factors[column];
      }
    }
  }
  return filters;
}

void AddConvolutions(Registry& registry) {
  const OpDefinition op = ConvolutionOp(PackScaledFilters);
  Translation translation = {
      // Their shared workspace was planned without Winograd's transformed filters.
      .ints = {{"activates_sum", 0},
               {"has_slopes", 0},
               {"is_glu", 0},
               {"shared_workspace_bytes", kMaxSharedBytes}},
      .tensor_ints = {"adds_residual", "is_gated", "padding"},
      .activation_codes = {"none", "Swish", "ReLU", "Clip", "HardSwish", "Sigmoid"},
  };
  for (int64_t images = 1; images <= 8; ++images) {
    translation.ints["images"] = images;
    translation.tensor_ints.insert("upsampling_" + std::to_string(images - 1));
    Add(registry, "Convolution" + (images > 1 ? std::to_string(images) : ""), op, translation,
        {kFloat});
  }
}

}  // namespace

void AddVersion2Ops(Registry& registry) {
  AddProjections(registry);
  AddAttention(registry);
  for (const Type type : {kFloat, kHalf}) {
    for (const bool is_packed : {false, true}) {
      for (const bool is_rotary : {false, true})
        AddGroupQuery(registry, type, is_packed, is_rotary);
    }
  }
  AddConvolutions(registry);
}

}  // namespace glufuse
