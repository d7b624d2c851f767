// The product of queries and keys.
#pragma once

#include "kernels/attention/products.h"

namespace glufuse {
namespace {

template <size_t Keys, size_t Vectors>
__attribute__((noinline)) void ScoreTile(const float* queries, size_t stride, const float* keys,
                                         size_t key_stride, size_t head_dim, float* out) {
  Floats sums[Keys][Vectors] = {};
  const float* rows[Keys];
  GLUFUSE_UNROLL
  for (size_t key = 0; key < Keys; ++key) rows[key] = keys + key * key_stride;
  Repeat<kUnrolled>(head_dim, [&](size_t d) GLUFUSE_INLINE_LAMBDA {
    AddOuterProduct<Keys, Vectors>(
        [&](size_t key, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[key][v]; },
        [&](size_t key) GLUFUSE_INLINE_LAMBDA { return rows[key][d]; },
        [&](size_t v) GLUFUSE_INLINE_LAMBDA { return Load<Floats>(queries + v * kLanes); });
    queries += stride;
    Pin(queries);
  });
  GLUFUSE_UNROLL
  for (size_t key = 0; key < Keys; ++key) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) Store(sums[key][v], out + key * stride + v * kLanes);
  }
}

template <size_t Vectors>
void ScoreMany(const Scores& scores, const float* queries, const FloatRows& keys, float* out,
               const PrefetchRange& ahead) {
  for (size_t first = 0; first < scores.keys;) {
    first += WithConstant<ScalarsFor(Vectors), false>(scores.keys - first, [&](auto count) {
      constexpr size_t kKeys = decltype(count)::value;
      for (size_t key = first; key < first + kKeys; ++key) PrefetchRow(ahead, key);
      ScoreTile<kKeys, Vectors>(queries, scores.stride, keys.data + first * keys.stride,
                                keys.stride, keys.head_dim, out + first * scores.stride);
    });
  }
}

// Lane i of the result is the sum of the lanes of vector i.
template <size_t Count = kLanes>
GLUFUSE_INLINE Floats SumEach(Floats (&vectors)[kLanes]) {
  GLUFUSE_UNROLL
  for (size_t i = 0; i < Count / 2; ++i) {
    const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
    vectors[i] = Shuffle<Deinterleave<0>>(a, b) + Shuffle<Deinterleave<1>>(a, b);
  }
  if constexpr (Count > 2) return SumEach<Count / 2>(vectors);
  return vectors[0];
}

// Scores queries that are laid out as rows. It reads the keys in order, and each only once for all
// the rows.
template <size_t Rows>
__attribute__((noinline)) void ScoreFew(const float* queries, size_t query_stride,
                                        const FloatRows keys, size_t count, float* out,
                                        size_t out_stride, const PrefetchRange ahead) {
  constexpr size_t kKeys = Min(4, kLanes / (Rows == 3 ? 4 : Rows));
  for (size_t first = 0; first < count; first += kKeys) {
    Floats sums[kLanes] = {};
    GLUFUSE_UNROLL
    for (size_t key = 0; key < kKeys; ++key) {
      const float* entries = keys.data + Min(first + key, count - 1) * keys.stride;
      const uintptr_t later = ahead.address + (first + key) * ahead.stride;
      ForEachVector(keys.head_dim, [&](size_t d, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        Prefetch<2>(later + d * sizeof(float));
        const Floats k = InRegister(Read<Float32>(entries + d, lanes));
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row) {
          Floats& sum = sums[row * kKeys + key];
          sum = Fma(Load<Floats>(queries + row * query_stride + d), k, sum);
        }
      });
    }
    const Floats totals = SumEach(sums);
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      const auto* lanes = reinterpret_cast<const char*>(&totals) + row * kKeys * sizeof(float);
      __builtin_memcpy(out + row * out_stride + first, lanes, kKeys * sizeof(float));
    }
  }
}

// Scores up to Columns values of each key, which fit one vector. Summing the SIMD lanes of each
// product would take longer than the product, so the keys are transposed in registers until each
// lane holds one.
template <size_t Columns>
__attribute__((noinline)) void ScoreOneVector(const Scores scores, const FloatRows queries,
                                              const FloatRows keys, bool accumulates) {
  const auto score = [&](size_t first, size_t count) GLUFUSE_INLINE_LAMBDA {
    Floats square[kLanes];
    const float* key = keys.data + first * keys.stride;
    const auto read = [&](size_t lanes) GLUFUSE_INLINE_LAMBDA {
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) {
        square[i] = Read<Float32>(key, lanes);
        if (i + 1 < count) key += keys.stride;
        Pin(key);
      }
    };
    Columns == kLanes&& keys.head_dim == kLanes ? read(kLanes) : read(keys.head_dim % kLanes);
    Transpose(square);
    for (size_t row = 0; row < scores.rows; ++row) {
      const float* query = queries.data + row * queries.stride;
      float* out = scores.values + row * scores.stride + first;
      Floats sums[2] = {};
      if (accumulates) sums[0] = Load<Floats>(out);
      GLUFUSE_UNROLL
      for (size_t d = 0; d < Columns; ++d)
        sums[d % 2] = Fma(Splat(query[d]), square[d], sums[d % 2]);
      Store(sums[0] + sums[1], out);
    }
  };
  ForEachVector(scores.keys, score);
}

// Scores keys with a small head_dim, one vector of it at a time.
void ScoreSmallHeads(const Scores& scores, const FloatRows& queries, const FloatRows& keys) {
  for (size_t left = 0; left < keys.head_dim; left += kLanes) {
    const size_t head_dim = Min(kLanes, keys.head_dim - left);
    const auto score = head_dim <= kLanes / 4   ? ScoreOneVector<kLanes / 4>
                       : head_dim <= kLanes / 2 ? ScoreOneVector<kLanes / 2>
                                                : ScoreOneVector<kLanes>;
    score(scores, {queries.data + left, queries.stride, head_dim},
          {keys.data + left, keys.stride, head_dim}, left > 0);
  }
}

void Score(const Scores& scores, const FloatRows& queries, const FloatRows& keys,
           PrefetchRange ahead) {
  if (!scores.queries_are_rows) {
    return ForEachQueryTile(scores.rows, [&](size_t top, auto vectors) {
      ScoreMany<decltype(vectors)::value>(scores, queries.data + top, keys, scores.values + top,
                                          ahead);
      ahead.bytes = 0;
    });
  }
  if (keys.head_dim <= kAttentionStep) return ScoreSmallHeads(scores, queries, keys);
  for (size_t row = 0; row < scores.rows;) {
    row += WithConstant<4, true>(NextTileSize(scores.rows - row, 4), [&](auto rows) {
      ScoreFew<decltype(rows)::value>(queries.data + row * queries.stride, queries.stride, keys,
                                      scores.keys, scores.values + row * scores.stride,
                                      scores.stride, ahead);
    });
  }
}

}  // namespace
}  // namespace glufuse
