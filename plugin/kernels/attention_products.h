// The two products of attention. Keys and values are read where they lie.
#pragma once

#include "kernels/attention_table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr size_t kSums = kTileRows * kTileVectors;
constexpr size_t kQueryVectors = kSums >= 12 ? 3 : 2, kScoredKeys = kSums >= 24 ? 8 : 4;
constexpr size_t kValueVectors = kSums >= 20 ? 4 : 2, kWeighedRows = kSums / kValueVectors;
static_assert(kKeyTile % kScoredKeys == 0 && kAttentionStep % kLanes == 0);

// With more, summing the lanes of each product costs more than a vector that is part empty.
constexpr size_t kMostFewRows = Least(8, kLanes * 3 / 4);

template <int CacheLevel>
GLUFUSE_INLINE void FetchRow(const RowsAhead& ahead, size_t row) {
  for (size_t byte = 0; byte < ahead.bytes; byte += kCacheLine) {
    Prefetch<CacheLevel>(ahead.address + row * ahead.stride + byte);
  }
}

template <size_t Vectors>
__attribute__((noinline)) void ScoreMany(const Scores& scores, const float* queries,
                                         const FloatRows& keys, float* out, RowsAhead ahead) {
  const size_t stride = scores.stride, depth = keys.depth;
  for (size_t first = 0; first < scores.keys; first += kScoredKeys) {
    const float* rows[kScoredKeys];
    GLUFUSE_UNROLL
    for (size_t key = 0; key < kScoredKeys; ++key) {
      rows[key] = keys.data + Least(first + key, scores.keys - 1) * keys.stride;
      FetchRow<2>(ahead, first + key);
    }
    Floats sums[kScoredKeys][Vectors] = {};
    const float* column = queries;
    for (size_t d = 0; d < depth; ++d, column += stride) {
      Floats q[Vectors];
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) q[v] = InRegister(Load<Floats>(column + v * kLanes));
      GLUFUSE_UNROLL
      for (size_t key = 0; key < kScoredKeys; ++key) {
        const Floats k = Splat(rows[key][d]);
        GLUFUSE_UNROLL
        for (size_t v = 0; v < Vectors; ++v) Accumulate(sums[key][v], k, q[v]);
      }
    }
    GLUFUSE_UNROLL
    for (size_t key = 0; key < kScoredKeys; ++key) {
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) {
        Store(sums[key][v], out + (first + key) * stride + v * kLanes);
      }
    }
  }
}

// Lane i of the result is the sum of the lanes of vector i.
template <size_t Count = kLanes>
GLUFUSE_INLINE Floats SumEach(Floats (&vectors)[kLanes]) {
  GLUFUSE_UNROLL
  for (size_t i = 0; i < Count / 2; ++i) {
    const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
    vectors[i] = Shuffle<EveryOther<0>>(a, b) + Shuffle<EveryOther<1>>(a, b);
  }
  if constexpr (Count > 2) return SumEach<Count / 2>(vectors);
  return vectors[0];
}

void ScoreFew(const Scores& scores, const FloatRows& queries, const FloatRows& keys,
              RowsAhead ahead) {
  const size_t stride = keys.stride, depth = keys.depth;
  size_t first = 0;
  for (; first + kLanes <= scores.keys; first += kLanes) {
    // The prefetches are spread over all the passes, or they would wait for each other.
    const size_t passes = scores.rows * ((depth + kLanes - 1) / kLanes);
    const size_t share = (kLanes + passes - 1) / (passes ? passes : 1);
    size_t fetched = 0;
    for (size_t row = 0; row < scores.rows; ++row) {
      Floats sums[kLanes] = {};
      for (size_t d = 0; d < depth; d += kLanes) {
        for (const size_t end = Least(fetched + share, kLanes); fetched < end; ++fetched) {
          FetchRow<2>(ahead, first + fetched);
        }
        const Floats q = Load<Floats>(queries.data + row * queries.stride + d);
        const float* key = keys.data + first * stride + d;
        GLUFUSE_UNROLL
        for (Floats& sum : sums) {
          sum = Fma(q, Load<Floats>(key), sum);
          key += stride;
          // Or the compiler keeps a pointer for each key, on the stack.
          __asm__("" : "+r"(key));
        }
      }
      Store(SumEach(sums), scores.values + row * kKeyTile + first);
    }
  }
  for (size_t row = 0; row < scores.rows && first < scores.keys; ++row) {
    Floats sums[kLanes] = {};
    for (size_t key = first; key < scores.keys; ++key) {
      Floats sum = {};
      for (size_t d = 0; d < depth; d += kLanes) {
        sum = Fma(Load<Floats>(queries.data + row * queries.stride + d),
                  Load<Floats>(keys.data + key * stride + d), sum);
      }
      sums[key - first] = sum;
    }
    Store(SumEach(sums), scores.values + row * kKeyTile + first);
  }
}

void Score(const Scores& scores, const FloatRows& queries, const FloatRows& keys, RowsAhead ahead) {
  if (scores.is_few) return ScoreFew(scores, queries, keys, ahead);
  for (size_t row = 0; row < scores.rows; ahead.bytes = 0) {
    const size_t vectors = (scores.rows - row + kLanes - 1) / kLanes;
    // Two pairs keep the FMA units busier than three and one.
    row += kLanes * WithHeight<kQueryVectors, true>(vectors == 4 ? 2 : vectors, [&](auto count) {
             ScoreMany<decltype(count)::value>(scores, queries.data + row, keys,
                                               scores.values + row, ahead);
           });
  }
}

struct Weighing {
  const float *weights, *values, *decays;
  float* sums;
  size_t keys, weight_stride, value_stride, sum_stride;
  uintptr_t ahead;
  size_t ahead_stride;
};

template <bool IsFew, size_t Rows, size_t Vectors>
__attribute__((noinline)) void WeighTile(const Weighing& tile) {
  Floats sums[Rows][Vectors] = {};
  const float *weights = tile.weights, *values = tile.values;
  uintptr_t ahead = tile.ahead;
  for (size_t key = 0; key < tile.keys; ++key) {
    Floats x[Vectors];
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      x[v] = InRegister(Load<Floats>(values + v * kLanes));
      if (IsFew ? v * sizeof(Floats) % kCacheLine == 0 : v == 0) {
        Prefetch<2>(ahead + v * sizeof(Floats));
      }
    }
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      const Floats weight = Splat(weights[IsFew ? row * kKeyTile : row]);
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) Accumulate(sums[row][v], weight, x[v]);
    }
    weights += IsFew ? 1 : tile.weight_stride;
    values += tile.value_stride;
    ahead += tile.ahead_stride;
  }
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    const Floats decay = Splat(tile.decays[row]);
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      float* total = tile.sums + row * tile.sum_stride + v * kLanes;
      Store(Fma(Load<Floats>(total), decay, sums[row][v]), total);
    }
  }
}

// Equal pieces of at most `most`: two middling tiles are faster than a full one and a sliver.
constexpr size_t NextPiece(size_t left, size_t most) {
  return left <= most ? left : Least(most, (left + 1) / 2);
}

template <bool IsFew>
void WeighAll(const Scores& weights, const FloatRows& values, const float* decays, float* sums,
              size_t stride, RowsAhead ahead) {
  size_t fetched = 0;
  for (size_t left = 0; left < values.depth;) {
    const size_t vectors = NextPiece((values.depth - left + kLanes - 1) / kLanes, kValueVectors);
    for (size_t top = 0; top < weights.rows;) {
      // Once all is fetched, a tile asks for what it has already.
      const bool fetches = fetched < ahead.bytes;
      const Weighing tile{weights.values + (IsFew ? top * kKeyTile : top),
                          values.data + left,
                          decays + top,
                          sums + top * stride + left,
                          weights.keys,
                          weights.stride,
                          values.stride,
                          stride,
                          fetches ? ahead.address + fetched : reinterpret_cast<uintptr_t>(sums),
                          fetches ? ahead.stride : 0};
      fetched += IsFew ? vectors * sizeof(Floats) : kCacheLine;
      top += WithHeight<kWeighedRows, true>(
          NextPiece(weights.rows - top, kWeighedRows), [&](auto rows) {
            WithHeight<kValueVectors, true>(vectors, [&](auto width) {
              WeighTile<IsFew, decltype(rows)::value, decltype(width)::value>(tile);
            });
          });
    }
    left += vectors * kLanes;
  }
}

void Weigh(const Scores& weights, const FloatRows& values, const float* decays, float* sums,
           size_t stride, RowsAhead ahead) {
  (weights.is_few ? WeighAll<true> : WeighAll<false>)(weights, values, decays, sums, stride, ahead);
}

}  // namespace
}  // namespace glufuse
