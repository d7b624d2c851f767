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

GLUFUSE_INLINE void FetchRow(const RowsAhead& ahead, size_t row) {
  for (size_t byte = 0; byte < ahead.bytes; byte += kCacheLine) {
    Prefetch<2>(ahead.address + row * ahead.stride + byte);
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
      FetchRow(ahead, first + key);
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

// Reads each key once for all its rows, and in order.
template <size_t Rows>
__attribute__((noinline)) void ScoreFew(const float* queries, size_t query_stride,
                                        const FloatRows keys, size_t count, float* out,
                                        size_t out_stride, const RowsAhead ahead) {
  constexpr size_t kKeys = Least(4, kLanes / (Rows == 3 ? 4 : Rows));
  for (size_t first = 0; first < count; first += kKeys) {
    Floats sums[kLanes] = {};
    GLUFUSE_UNROLL
    for (size_t key = 0; key < kKeys; ++key) {
      const float* entries = keys.data + Least(first + key, count - 1) * keys.stride;
      const uintptr_t later = ahead.address + (first + key) * ahead.stride;
      for (size_t d = 0; d < keys.depth; d += kLanes) {
        Prefetch<2>(later + d * sizeof(float));
        const Floats k = InRegister(Load<Floats>(entries + d));
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row) {
          Floats& sum = sums[row * kKeys + key];
          sum = Fma(Load<Floats>(queries + row * query_stride + d), k, sum);
        }
      }
    }
    const Floats totals = SumEach(sums);
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      const auto* lanes = reinterpret_cast<const char*>(&totals) + row * kKeys * sizeof(float);
      __builtin_memcpy(out + row * out_stride + first, lanes, kKeys * sizeof(float));
    }
  }
}

// Equal pieces of at most `most`: two middling tiles are faster than a full one and a sliver.
constexpr size_t NextPiece(size_t left, size_t most) {
  return left <= most ? left : Least(most, (left + 1) / 2);
}

void Score(const Scores& scores, const FloatRows& queries, const FloatRows& keys, RowsAhead ahead) {
  for (size_t row = 0; row < scores.rows && scores.is_few;) {
    row += WithHeight<4, true>(NextPiece(scores.rows - row, 4), [&](auto rows) {
      ScoreFew<decltype(rows)::value>(queries.data + row * queries.stride, queries.stride, keys,
                                      scores.keys, scores.values + row * scores.stride,
                                      scores.stride, ahead);
    });
  }
  for (size_t row = 0; row < scores.rows && !scores.is_few; ahead.bytes = 0) {
    const size_t vectors = NextPiece((scores.rows - row + kLanes - 1) / kLanes, kQueryVectors);
    row += kLanes * WithHeight<kQueryVectors, true>(vectors, [&](auto count) {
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
    // Whichever are fewer stay in registers, the weights or the values.
    Floats x[Vectors], weight[Rows];
    GLUFUSE_UNROLL
    for (size_t i = 0; i < Rows * Vectors; ++i) {
      const size_t row = Rows < Vectors ? i % Rows : i / Vectors,
                   v = Rows < Vectors ? i / Rows : i % Vectors;
      if (v == 0) weight[row] = Splat(weights[IsFew ? row * tile.weight_stride : row]);
      if (row == 0) x[v] = InRegister(Load<Floats>(values + v * kLanes));
      if (row == 0 && (IsFew ? v * sizeof(Floats) % kCacheLine == 0 : v == 0)) {
        Prefetch<2>(ahead + v * sizeof(Floats));
      }
      Accumulate(sums[row][v], weight[row], x[v]);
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

// Few rows take as much of each value as the registers hold, so as to read the values in order.
constexpr size_t VectorsFor(size_t rows, bool is_few) {
  return is_few && rows < kWeighedRows ? Least(8, kSums / rows) : kValueVectors;
}

template <bool IsFew>
void WeighAll(const Scores& weights, const FloatRows& values, const float* decays, float* sums,
              size_t stride, RowsAhead ahead) {
  size_t fetched = 0;
  for (size_t left = 0; left < values.depth;) {
    const size_t vectors =
        NextPiece((values.depth - left + kLanes - 1) / kLanes, VectorsFor(weights.rows, IsFew));
    for (size_t top = 0; top < weights.rows;) {
      // Once all is fetched, a tile asks for what it has already.
      const bool fetches = fetched < ahead.bytes;
      const Weighing tile{weights.values + (IsFew ? top * weights.stride : top),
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
            WithHeight<VectorsFor(decltype(rows)::value, IsFew), true>(vectors, [&](auto width) {
              WeighTile<IsFew, decltype(rows)::value, decltype(width)::value>(tile);
            });
          });
    }
    left += vectors * kLanes;
  }
}

void Weigh(const Scores& weights, const FloatRows& values, const float* decays, float* sums,
           size_t stride, RowsAhead ahead) {
  if (!weights.is_few) return WeighAll<false>(weights, values, decays, sums, stride, ahead);
  // The values come from memory, so all passes over a few of them go before the next few.
  constexpr size_t kKeysOfAPass = 16;
  constexpr float kNoDecays[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  static_assert(kMostFewRows <= sizeof kNoDecays / sizeof(float));
  const bool is_one_pass =
      values.depth <= VectorsFor(weights.rows, true) * kLanes && weights.rows <= kWeighedRows;
  const size_t step = is_one_pass ? weights.keys : kKeysOfAPass;
  for (size_t first = 0; first < weights.keys; first += step) {
    Scores some = weights;
    some.values += first;
    some.keys = Least(step, weights.keys - first);
    WeighAll<true>(some, {values.data + first * values.stride, values.stride, values.depth},
                   first ? kNoDecays : decays, sums, stride,
                   {ahead.address + first * ahead.stride, ahead.stride, ahead.bytes});
  }
}

}  // namespace
}  // namespace glufuse
