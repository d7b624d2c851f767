#include "linear_attention/chunk.h"

#include <algorithm>

namespace glufuse {
namespace {

// A long run of decays would end in subnormal numbers, which some processors multiply very slowly.
float Flushed(float decay) { return decay < 0x1p-100f ? 0 : decay; }

}  // namespace

void RunChunk(const LinearAttentionKernels& kernels, const HeadSizes& sizes,
              const TokenChunk& chunk, float* scratch) {
  const auto [key_dim, value_dim, queries] = sizes;
  const size_t tokens = chunk.tokens, rows = (1 + queries) * tokens;
  // Each of the first three has a row for each key, and then for each query of one head after
  // another.
  float* const from_state = scratch;
  float* const packed = from_state + rows * value_dim;
  float* const with_keys = packed + rows * key_dim;
  float* const keys_transposed = with_keys + rows * kChunkTokens;
  for (size_t token = 0; token < tokens; ++token) {
    const float* key = chunk.keys.data + token * chunk.keys.stride;
    std::copy_n(key, key_dim, packed + token * key_dim);
    for (size_t i = 0; i < key_dim; ++i) keys_transposed[i * tokens + token] = key[i];
    for (size_t head = 0; head < queries; ++head) {
      const float* query = chunk.queries.data + token * chunk.queries.stride + head * key_dim;
      std::copy_n(query, key_dim, packed + ((1 + head) * tokens + token) * key_dim);
    }
  }
  const size_t first = chunk.is_delta ? 0 : tokens;
  const Strided<const float> factors = {packed + first * key_dim, key_dim};
  kernels.multiply({{from_state + first * value_dim, value_dim},
                    factors,
                    {chunk.past, value_dim},
                    rows - first,
                    value_dim,
                    key_dim});
  kernels.multiply({{with_keys + first * tokens, tokens},
                    factors,
                    {keys_transposed, tokens},
                    rows - first,
                    tokens,
                    key_dim});

  // The keys' rows of `from_state` turn into the updates u, one after another. No sum includes a
  // later token, not even with a factor of zero, so a NaN never reaches an earlier result.
  const Strided<const float> updates = {from_state, value_dim};
  float since_start = 1, since[kChunkTokens], weights[kChunkTokens];
  for (size_t token = 0; token < tokens; ++token) {
    since_start = Flushed(since_start * chunk.decays[token]);
    for (size_t i = 0; i < token; ++i) since[i] = Flushed(since[i] * chunk.decays[token]);
    since[token] = 1;
    float* const update = from_state + token * value_dim;
    const float* value = chunk.values.data + token * chunk.values.stride;
    if (chunk.is_delta) {
      const float beta = chunk.betas[token];
      for (size_t i = 0; i < token; ++i)
        weights[i] = -beta * since[i] * with_keys[token * tokens + i];
      weights[token] = -beta * since_start;
      kernels.multiply(
          {{update, 0}, {weights, 0}, updates, 1, value_dim, token + 1, {value, 0}, beta});
    } else {
      std::copy_n(value, value_dim, update);
    }
    for (size_t head = 0; head < queries; ++head) {
      const size_t row = (1 + head) * tokens + token;
      for (size_t i = 0; i <= token; ++i)
        weights[i] = chunk.scale * since[i] * with_keys[row * tokens + i];
      float* const result = chunk.results.data + token * chunk.results.stride + head * value_dim;
      kernels.multiply({{result, 0},
                        {weights, 0},
                        updates,
                        1,
                        value_dim,
                        token + 1,
                        {from_state + row * value_dim, 0},
                        chunk.scale * since_start});
    }
  }

  for (size_t token = 0; token + 1 < tokens; ++token) {
    float* const update = from_state + token * value_dim;
    kernels.multiply({{update, 0}, {since + token, 0}, {update, 0}, 1, value_dim, 1});
  }
  kernels.multiply({{chunk.present, value_dim},
                    {keys_transposed, tokens},
                    updates,
                    key_dim,
                    value_dim,
                    tokens,
                    {chunk.past, value_dim},
                    since_start,
                    chunk.prefetches ? key_dim * value_dim * sizeof(float) : 0});
}

}  // namespace glufuse
