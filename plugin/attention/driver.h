// Dividing attention into tasks.
#pragma once

#include "attention/cache.h"
#include "host/op.h"

namespace glufuse {

class AttentionDriver {
 public:
  AttentionDriver(const Attributes& attributes, const InstructionSet& set);

  // First fills `caches`, the keys' and the values', if there are any.
  void Run(Context& context, const Problem& problem, const Cache (*caches)[2]) const;

 private:
  const InstructionSet& set_;
  Plan plan_;
  size_t shared_bytes_;
};

}  // namespace glufuse
