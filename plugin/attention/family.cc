#include "attention/family.h"

#include "attention/group_query.h"
#include "attention/sliding_cache.h"

namespace glufuse {

void RegisterAttention(Registry& registry) {
  registry.AddPool("Attention", 8, AttentionOp());
  registry.AddPool("GroupQueryAttention", 6, GroupQueryOp());
  registry.AddConstant("attention_staged_tokens", kStagedTokens);
  registry.AddConstant("attention_max_normalized_head_dim", kMaxNormalizedHeadDim);
  registry.AddConstant("attention_key_tile", kKeyTile);
  registry.AddConstant("attention_step", kAttentionStep);
  registry.AddConstant("attention_max_queries", kMaxQueryRows);
  registry.AddConstant("attention_max_partials", kMaxPartials);
}

}  // namespace glufuse
