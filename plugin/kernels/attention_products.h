// The two products of attention. Keys and values are read where they lie.
#pragma once

#include "kernels/attention_table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr size_t kSums = kTileRows * kTileVectors;
// Each tile leaves a register free: without one, GCC spills the sums of an unrolled loop.
constexpr size_t kQueryVectors = kSums >= 24 ? 3 : 2;
constexpr size_t kValueVectors = kSums >= 20 ? 4 : 2, kWeighedRows = kSums / kValueVectors;
constexpr size_t kUnrolled = 4;
static_assert(kAttentionStep % kLanes == 0);

// With more, summing the lanes of each product costs more than a vector that is part empty.
constexpr size_t kMostFewRows = Least(8, kLanes * 3 / 4);

GLUFUSE_INLINE void FetchRow(const RowsAhead& ahead, size_t row) {
  for (size_t byte = 0; byte < ahead.bytes; byte += kCacheLine) {
    Prefetch<2>(ahead.address + row * ahead.stride + byte);
  }
}

// Calls step(index) for each index, several in each turn of the loop.
template <size_t Unrolled, class Step>
GLUFUSE_INLINE void Repeat(size_t count, Step step) {
  size_t index = 0;
  for (; index + Unrolled <= count; index += Unrolled) {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < Unrolled; ++i) step(index + i);
  }
  for (; index < count; ++index) step(index);
}

template <size_t Keys, size_t Vectors>
__attribute__((noinline)) void ScoreTile(const float* queries, size_t stride, const float* keys,
                                         size_t key_stride, size_t depth, float* out) {
  Floats sums[Keys][Vectors] = {};
  const float* rows[Keys];
  GLUFUSE_UNROLL
  for (size_t key = 0; key < Keys; ++key) rows[key] = keys + key * key_stride;
  Repeat<kUnrolled>(depth, [&](size_t d) GLUFUSE_INLINE_LAMBDA {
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
               const RowsAhead& ahead) {
  // Each key takes a pointer.
  constexpr size_t kMostKeys = Least(8, kSums / Vectors);
  for (size_t first = 0; first < scores.keys;) {
    first += WithHeight<kMostKeys, false>(scores.keys - first, [&](auto count) {
      constexpr size_t kKeys = decltype(count)::value;
      for (size_t key = first; key < first + kKeys; ++key) FetchRow(ahead, key);
      ScoreTile<kKeys, Vectors>(queries, scores.stride, keys.data + first * keys.stride,
                                keys.stride, keys.depth, out + first * scores.stride);
    });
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
  float *sums, *copy;
  size_t keys, weight_stride, value_stride, sum_stride;
  uintptr_t ahead;
  size_t ahead_stride;
};

// With Copies it also saves the values that it reads, side by side.
template <bool IsFew, bool Copies, size_t Rows, size_t Vectors>
__attribute__((noinline)) void WeighTile(const Weighing& tile) {
  Floats sums[Rows][Vectors] = {};
  const float *weights = tile.weights, *values = tile.values;
  float* const copy = tile.copy;
  const size_t weight_stride = tile.weight_stride, value_stride = tile.value_stride;
  const size_t ahead_stride = tile.ahead_stride;
  uintptr_t ahead = tile.ahead;
  Repeat<IsFew ? 1 : kUnrolled>(tile.keys, [&](size_t key) GLUFUSE_INLINE_LAMBDA {
    AddOuterProduct<Rows, Vectors>(
        [&](size_t row, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[row][v]; },
        [&](size_t row)
            GLUFUSE_INLINE_LAMBDA { return weights[IsFew ? row * weight_stride : row]; },
        [&](size_t v) GLUFUSE_INLINE_LAMBDA {
          if (IsFew ? v * sizeof(Floats) % kCacheLine == 0 : v == 0) {
            Prefetch<2>(ahead + v * sizeof(Floats));
          }
          const Floats x = Load<Floats>(values + v * kLanes);
          if constexpr (Copies) Store(x, copy + (key * Vectors + v) * kLanes);
          return x;
        });
    weights += IsFew ? 1 : weight_stride;
    values += value_stride;
    ahead += ahead_stride;
    Pin(weights), Pin(values), Pin(ahead);
  });
  const float* const decays = tile.decays;
  float* const totals = tile.sums;
  const size_t stride = tile.sum_stride;
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      float* total = totals + row * stride + v * kLanes;
      const Floats sum = sums[row][v];
      // Adding zero drops a zero's sign, as a hidden tile does in the plans that visit one.
      Store((decays ? Fma(Load<Floats>(total), Splat(decays[row]), sum) : sum) + 0.0f, total);
    }
  }
}

// Few rows take as much of each value as the registers hold, so as to read the values in order.
constexpr size_t VectorsFor(size_t rows, bool is_few) {
  return is_few && rows < kWeighedRows ? Least(8, kSums / rows) : kValueVectors;
}

template <bool IsFew>
void WeighRows(const Weighing& tile, size_t rows, size_t vectors) {
  WithHeight<kWeighedRows, true>(rows, [&](auto height) {
    constexpr size_t kRows = decltype(height)::value;
    WithHeight<VectorsFor(kRows, IsFew), true>(vectors, [&](auto width) {
      constexpr size_t kVectors = decltype(width)::value;
      if constexpr (!IsFew && kRows == kWeighedRows) {
        if (tile.copy) return WeighTile<false, true, kRows, kVectors>(tile);
      }
      WeighTile<IsFew, false, kRows, kVectors>(tile);
    });
  });
}

template <bool IsFew>
void WeighAll(const Scores& weights, const FloatRows& values, const float* decays, float* sums,
              size_t stride, RowsAhead ahead, float* spare) {
  // Values that lie far apart, or across cache lines, push each other out of the L1 cache. So a
  // strip's first tile, which is then a full one, copies the strip for the others.
  const bool copies = !IsFew && spare && weights.rows >= 2 * kWeighedRows;
  Weighing tile;
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.sum_stride = stride;
  size_t fetched = 0;
  for (size_t left = 0, width; left < values.depth; left += width) {
    const size_t vectors =
        NextPiece((values.depth - left + kLanes - 1) / kLanes, VectorsFor(weights.rows, IsFew));
    width = vectors * kLanes;
    // Many rows fetch only that far: all at once would keep them waiting.
    const size_t end_of_next_strip = (left + 2 * width) * sizeof(float) + kCacheLine;
    const size_t wanted = IsFew ? ahead.bytes : Least(ahead.bytes, end_of_next_strip);
    tile.values = values.data + left;
    tile.value_stride = values.stride;
    tile.copy = copies ? spare : nullptr;
    for (size_t top = 0, rows; top < weights.rows; top += rows) {
      rows = NextPiece(weights.rows - top, kWeighedRows);
      tile.weights = weights.values + (IsFew ? top * weights.stride : top);
      tile.decays = decays ? decays + top : nullptr;
      tile.sums = sums + top * stride + left;
      // Once all is fetched, a tile asks for what it has already.
      const bool fetches = fetched < wanted;
      tile.ahead = fetches ? ahead.address + fetched : reinterpret_cast<uintptr_t>(sums);
      tile.ahead_stride = fetches ? ahead.stride : 0;
      if (fetches) fetched += IsFew ? vectors * sizeof(Floats) : kCacheLine;
      WeighRows<IsFew>(tile, rows, vectors);
      if (tile.copy) tile.values = spare, tile.value_stride = width, tile.copy = nullptr;
    }
  }
}

void Weigh(const Scores& weights, const FloatRows& values, const float* decays, float* sums,
           size_t stride, RowsAhead ahead, float* spare) {
  if (!weights.is_few) return WeighAll<false>(weights, values, decays, sums, stride, ahead, spare);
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
                   {ahead.address + first * ahead.stride, ahead.stride, ahead.bytes}, nullptr);
  }
}

}  // namespace
}  // namespace glufuse
