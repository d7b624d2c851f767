// Divides attention into tasks, and runs them.
#pragma once

#include "attention/cache.h"
#include "host/op.h"

namespace glufuse {

// In decode there are too few queries to occupy the threads, so the keys are divided into parts.
// This limits the partial results of all parts together, which lie in the shared workspace.
constexpr size_t kMaxPartials = 512;

class AttentionDriver {
 public:
  AttentionDriver(const Attributes& attributes, const InstructionSet& set);

  // If `caches` is not null, this also fills the key cache and the value cache.
  void Run(Context& context, const AttentionProblem& problem, const Cache (*caches)[2]) const;
  void RequireSharedBytes(size_t bytes) const;

 private:
  const InstructionSet& set_;
  Plan plan_;
  size_t shared_bytes_;
};

}  // namespace glufuse
