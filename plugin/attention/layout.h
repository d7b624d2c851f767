// Chooses how a tile of queries and its sums lie in memory.
#pragma once

#include "attention/problem.h"

namespace glufuse {

// How the queries are laid out for their product with the keys.
enum class Layout {
  kFewQueries,   // Each query is a row, as in decode.
  kManyQueries,  // Each SIMD lane holds one query, as in prefill.
  // Many queries on so few keys that transposing the queries would cost too much. The keys are
  // packed like the weights of a projection instead, and only the scores are transposed.
  kFewKeys,
};

// Whether the kernels can read these heads without a copy.
inline bool IsInPlace(const HeadsView& heads) {
  return heads.type == Type::kFloat32 && !heads.channel_stride;
}

// The layouts round differently, so the choice must not depend on the plan.
Layout LayoutFor(const AttentionKernels& kernels, const AttentionProblem& problem, size_t group);

// Whether the sums of many queries should lie as [head_dim][query]. Both ways give the same bits.
bool PrefersTransposedSums(const AttentionKernels& kernels, size_t rows, size_t head_dim);

}  // namespace glufuse
