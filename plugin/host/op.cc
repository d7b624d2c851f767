#include "host/op.h"

#include <algorithm>

namespace glufuse {

const std::vector<OpDefinition>& AllOps() {
  // Never destroyed: sessions may outlive this library's static destructors.
  static const auto& all = *new std::vector<OpDefinition>([] {
    std::vector<OpDefinition> ops;
    AddElementwiseOps(ops);
    AddLinearOps(ops);
    AddMlpOps(ops);
    AddMlpAliases(ops);
    AddEmbeddingOps(ops);
    AddAttentionOps(ops);
    AddGroupQueryOps(ops);
    AddConvolutionOps(ops);
    AddPoolingOps(ops);
    AddCumSumOps(ops);
    AddXorSumOps(ops);
    return ops;
  }());
  return all;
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
