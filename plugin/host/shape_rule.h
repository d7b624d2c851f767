// How an op tells the runtime's planner the shapes of its outputs.
#pragma once

#include "host/host.h"

namespace glufuse {

struct SymbolicShape {
  void Set(size_t axis, int64_t size) {
    sizes[axis] = size;
    names[axis].clear();
  }
  bool operator==(const SymbolicShape& other) const {
    return sizes == other.sizes && names == other.names;
  }

  Shape sizes;                     // A size is negative if it is unknown.
  std::vector<std::string> names;  // An unknown size may have a name.
};

// What the runtime knows of a node before it creates the kernel. None of it has been validated.
class ShapeContext {
 public:
  virtual ~ShapeContext() = default;
  // A shape of unknown rank has no axes. Throws if the node lacks this input.
  virtual SymbolicShape InputShape(size_t index) const = 0;
  virtual std::optional<int64_t> FindInt(const std::string& name) const = 0;
};

// Returns the shape of one output, or nothing if that is not certain. A rule is only called if the
// first input has at least one axis.
using ShapeRule = std::function<std::optional<SymbolicShape>(const ShapeContext&, size_t output)>;

inline std::optional<SymbolicShape> SameShapeAsInput(const ShapeContext& node, size_t) {
  return node.InputShape(0);
}

}  // namespace glufuse
