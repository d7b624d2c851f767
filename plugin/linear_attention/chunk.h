// The recurrence of linear attention for one head, a chunk of tokens at a time.
//
// Token by token, it is: S = decay S; u = beta (v - k S), or just v; S += k^T u; out = scale q S.
// A chunk multiplies all its keys and queries by the state at once, corrects those products for the
// earlier tokens of the chunk, and updates the state once. So the state goes through three matrix
// products, instead of through three passes for each token.
#pragma once

#include "kernels/dispatch.h"
#include "kernels/linear_attention/table.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(LinearAttentionKernels, linear_attention)

// The corrections grow with the square of this, and are a sixth of the work for heads of 128. It is
// fixed so that every plan gives the same bits.
constexpr size_t kChunkTokens = 16;

struct HeadSizes {
  // passes/glufuse/families/linear_attention/plan.py has the same formula.
  size_t ScratchBytes() const {
    return sizeof(float) * kChunkTokens *
           ((1 + queries) * (key_dim + value_dim + kChunkTokens) + key_dim);
  }

  size_t key_dim, value_dim;
  size_t queries;  // How many query heads read the state. They lie side by side.
};

struct TokenChunk {
  size_t tokens;
  Strided<const float> queries, keys, values;
  Strided<float> results;
  const float* past;  // The state before the chunk. It may be the same memory as `present`.
  float* present;
  float scale;
  bool is_delta;  // Whether a token's value is first reduced by what the state predicts for it.
  // Whether the next head's state is prefetched while this one is updated. The first product reads
  // a state by strips of columns, which the hardware prefetcher does not follow.
  bool prefetches;
  float decays[kChunkTokens], betas[kChunkTokens];
};

void RunChunk(const LinearAttentionKernels& kernels, const HeadSizes& sizes,
              const TokenChunk& chunk, float* scratch);

}  // namespace glufuse
