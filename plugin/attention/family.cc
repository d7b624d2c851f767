#include "attention/family.h"

#include "attention/driver.h"

namespace glufuse {

void RegisterAttention(Registry& registry) {
  registry.AddPool("Attention", 8, AttentionOp());
  AddGroupQueryOps(registry);
  registry.AddConstant("attention_key_tile", kKeyTile);
  registry.AddConstant("attention_step", kAttentionStep);
  registry.AddConstant("attention_max_queries", kMaxQueryRows);
  registry.AddConstant("attention_max_partials", kMaxPartials);
}

}  // namespace glufuse
