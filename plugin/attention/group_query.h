// ONNX Runtime's GroupQueryAttention: causal attention on a cache in which each batch entry has its
// own length.
#pragma once

#include "host/op.h"

namespace glufuse {

// Where a node has its inputs. The queries come first, and each pair is named by its first input.
struct GroupQueryForm {
  size_t past_key;   // The past values follow.
  size_t seqlens_k;  // The total length follows.
  // The values follow. Without keys, the first input holds the queries, keys and values.
  std::optional<size_t> key = {};
  std::optional<size_t> cosines = {};  // The sines follow.
  std::optional<size_t> position_ids = {}, bias = {}, sinks = {};
  std::optional<size_t> query_norm = {};  // The keys' weights follow.
  bool has_sliding_cache = false, is_smooth = false;
};

std::unique_ptr<Kernel> CreateGroupQuery(const GroupQueryForm& form, const Attributes& attributes,
                                         const InstructionSet& set);

OpDefinition GroupQueryOp();

}  // namespace glufuse
