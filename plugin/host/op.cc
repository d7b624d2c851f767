#include "host/op.h"

#include <algorithm>

namespace glufuse {

Schema VariadicSchema(const std::vector<Type>& input_types, Type output_type) {
  Schema schema{{}, Variadic::kMixedTypes, Variadic::kSameType};
  for (const Type type : input_types) schema.signatures.push_back({{type}, {output_type}});
  return schema;
}

Schema SameFloatSchema(size_t inputs) {
  Schema schema;
  for (const Type type : FloatTypes()) {
    schema.signatures.push_back({std::vector(inputs, type), {type}});
  }
  return schema;
}

void RequireTypes(const std::vector<Type>& actual, const std::vector<Type>& expected,
                  const std::string& what) {
  if (actual.size() != expected.size()) {
    Fail("the number of " + what + "s is " + std::to_string(actual.size()) + ", but must be " +
         std::to_string(expected.size()));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    Fail(what + " " + std::to_string(i) + " is " + Describe(actual[i]) + ", but must be " +
         Describe(expected[i]));
  }
}

Type InputTypeAmong(const Attributes& attributes, size_t index, const std::vector<Type>& allowed) {
  const std::vector<Type>& types = attributes.InputTypes();
  const bool fits =
      index < types.size() && std::count(allowed.begin(), allowed.end(), types[index]);
  return fits ? types[index] : allowed[0];
}

Signature OpDefinition::CheckInputs(const Attributes& attributes) const {
  const std::vector<Type>& actual = attributes.InputTypes();
  Signature expected = schema.signatures[0];
  if (node_types) {
    expected = node_types(attributes);
  } else {
    for (const Signature& signature : schema.signatures) {
      if (signature.inputs == actual) expected = signature;
    }
  }
  RequireTypes(actual, expected.inputs, "input");
  return expected;
}

bool OpDefinition::AllowsInPlace(size_t input, size_t output) const {
  const auto matches = [=](InPlace pair) { return pair.input == input && pair.output == output; };
  return std::any_of(in_place.begin(), in_place.end(), matches);
}

Plan::Plan(const Attributes& attributes) : tile(size_t(attributes.Int("tile", 1, kMaxTile))) {
  const int64_t min = attributes.Int("workspace_min", 0, kMaxWorkspace);
  const int64_t max = attributes.FindInt("workspace_max").value_or(kMaxWorkspace);
  workspace_bytes = size_t(attributes.Int("workspace_bytes", min, std::min(max, kMaxWorkspace)));
}

void Plan::RequireWorkspace(size_t bytes) const {
  if (bytes <= workspace_bytes) return;
  Fail("a tile of " + std::to_string(tile) + " needs " + std::to_string(bytes) +
       " bytes, but workspace_bytes is " + std::to_string(workspace_bytes));
}

}  // namespace glufuse
