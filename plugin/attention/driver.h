// Divides attention into tasks, and runs them.
#pragma once

#include "attention/cache.h"
#include "host/op.h"

namespace glufuse {

class AttentionDriver {
 public:
  AttentionDriver(const Attributes& attributes, const InstructionSet& set);

  // If `caches` is not null, this also fills the key cache and the value cache.
  void Run(Context& context, const AttentionProblem& problem, const Cache (*caches)[2]) const;

 private:
  const InstructionSet& set_;
  Plan plan_;
  size_t shared_bytes_;
};

}  // namespace glufuse
