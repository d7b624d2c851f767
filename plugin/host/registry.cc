#include "host/registry.h"

namespace glufuse {

Registry::Registry() {
  AddConstant("cache_line_bytes", kCacheLine);
  AddConstant("max_tile", kMaxTile);
  AddConstant("max_workspace", kMaxWorkspace);
#define GLUFUSE_FAMILY(Family) \
  family_ = #Family;           \
  Register##Family(*this);
#include "families.inc"
#undef GLUFUSE_FAMILY
}

const Registry& Registry::Get() {
  // It is never destroyed, because sessions may outlive this library's static destructors.
  static const Registry& registry = *new Registry;
  return registry;
}

void Registry::Add(const std::string& name, OpDefinition op) {
  ops_.push_back({name, family_, std::make_shared<OpDefinition>(std::move(op))});
}

void Registry::AddPool(const std::string& stem, size_t size, OpDefinition op) {
  const auto shared = std::make_shared<OpDefinition>(std::move(op));
  for (size_t number = 1; number <= size; ++number) {
    ops_.push_back({stem + "_" + std::to_string(number), family_, shared});
  }
  pools_.emplace_back(stem, size);
}

}  // namespace glufuse
