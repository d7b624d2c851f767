// The ops of all families, by name.
#pragma once

#include "host/op.h"

namespace glufuse {

struct NamedOp {
  std::string name;
  const char* family;
  std::shared_ptr<const OpDefinition> definition;
};

class Registry {
 public:
  // Returns the registry that holds every family of families.inc.
  static const Registry& Get();

  void Add(const std::string& name, OpDefinition op);
  // Adds the op under the names <stem>_1 to <stem>_<size>. A model can hold only one function for
  // each name, so the pass takes another name from the pool for each distinct fallback body.
  void AddPool(const std::string& stem, size_t size, OpDefinition op);
  // Publishes a constant that the Python package repeats, so that a test can compare the two.
  void AddConstant(const std::string& name, size_t value) { constants_.emplace_back(name, value); }

  using Numbers = std::vector<std::pair<std::string, size_t>>;
  const std::vector<NamedOp>& ops() const { return ops_; }
  const Numbers& pools() const { return pools_; }
  const Numbers& constants() const { return constants_; }

 private:
  Registry();

  const char* family_ = nullptr;  // The family that is adding its ops.
  std::vector<NamedOp> ops_;
  Numbers pools_, constants_;
};

#define GLUFUSE_FAMILY(Family) void Register##Family(Registry& registry);
#include "families.inc"
#undef GLUFUSE_FAMILY

}  // namespace glufuse
