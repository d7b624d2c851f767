// The product of softmax weights and values.
#pragma once

#include "kernels/attention/products.h"

namespace glufuse {
namespace {

// This is half of an L1 cache of 32 KiB. Values of up to this size stay in it, so reading them all
// for each register tile is faster than copying them.
constexpr size_t kCachedValueBytes = 16 << 10;

struct ValueTile {
  const float *weights, *values, *decays, *factors;
  float *sums, *out, *copy;  // `out` is not used if the queries are rows.
  size_t keys, weight_stride, value_stride, sum_stride, out_stride;
  uintptr_t ahead;
  size_t ahead_stride;
};

// Returns total * decay + sum, where the decay is one float or a vector. Without a decay it returns
// the sum.
template <class Decay = float>
GLUFUSE_INLINE Floats NextTotal(Floats sum, const float* decay, const float* total) {
  if (decay) sum = Fma(Load<Floats>(total), Load<Decay>(decay) - Floats{}, sum);
  // Adding zero turns -0 into +0. Visiting a hidden tile does so too, and the bits must not depend
  // on whether a plan visits one.
  return sum + 0.0f;
}

// Multiplies one register tile. With Copies it also saves the values that it reads in a contiguous
// buffer.
template <bool QueriesAreRows, bool Copies, size_t Rows, size_t Vectors>
GLUFUSE_INLINE void MultiplyTileInline(const ValueTile& tile) {
  Floats sums[Rows][Vectors] = {};
  const float *weights = tile.weights, *values = tile.values;
  float* const copy = tile.copy;
  const size_t weight_stride = tile.weight_stride, value_stride = tile.value_stride;
  const size_t ahead_stride = tile.ahead_stride;
  uintptr_t ahead = tile.ahead;
  Repeat<QueriesAreRows ? 1 : kUnrolled>(tile.keys, [&](size_t key) GLUFUSE_INLINE_LAMBDA {
    AddOuterProduct<Rows, Vectors>(
        [&](size_t row, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[row][v]; },
        [&](size_t row)
            GLUFUSE_INLINE_LAMBDA { return weights[QueriesAreRows ? row * weight_stride : row]; },
        [&](size_t v) GLUFUSE_INLINE_LAMBDA {
          if (QueriesAreRows ? v * sizeof(Floats) % kCacheLine == 0 : v == 0) {
            Prefetch<2>(ahead + v * sizeof(Floats));
          }
          const Floats x = Load<Floats>(values + v * kLanes);
          if constexpr (Copies) Store(x, copy + (key * Vectors + v) * kLanes);
          return x;
        });
    weights += QueriesAreRows ? 1 : weight_stride;
    values += value_stride;
    ahead += ahead_stride;
    Pin(weights), Pin(values), Pin(ahead);
  });
  const float* const decays = tile.decays;
  float* const totals = tile.sums;
  const float* const factors = QueriesAreRows ? nullptr : tile.factors;
  float* const out = QueriesAreRows ? totals : tile.out;
  const size_t stride = tile.sum_stride, out_stride = QueriesAreRows ? stride : tile.out_stride;
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      const float* total = totals + row * stride + v * kLanes;
      const Floats sum = NextTotal(sums[row][v], decays ? decays + row : nullptr, total);
      Store(factors ? sum * factors[row] : sum, out + row * out_stride + v * kLanes);
    }
  }
}

template <bool QueriesAreRows, bool Copies, size_t Rows, size_t Vectors>
__attribute__((noinline)) void MultiplyTile(const ValueTile& tile) {
  MultiplyTileInline<QueriesAreRows, Copies, Rows, Vectors>(tile);
}

// In decode a tile takes as much of each value as the registers hold, so that the values are read
// in order.
constexpr size_t VectorsFor(size_t rows, bool queries_are_rows) {
  return queries_are_rows && rows < kValueTileRows ? Min(8, kSums / rows) : kValueVectors;
}

template <bool QueriesAreRows>
void MultiplyRows(const ValueTile& tile, size_t rows, size_t vectors) {
  WithConstant<kValueTileRows, true>(rows, [&](auto height) {
    constexpr size_t kRows = decltype(height)::value;
    WithConstant<VectorsFor(kRows, QueriesAreRows), true>(vectors, [&](auto width) {
      constexpr size_t kVectors = decltype(width)::value;
      if constexpr (!QueriesAreRows && kRows == kValueTileRows) {
        if (tile.copy) return MultiplyTile<false, true, kRows, kVectors>(tile);
      }
      MultiplyTile<QueriesAreRows, false, kRows, kVectors>(tile);
    });
  });
}

// Prefetches the part of the results and of the next queries that belongs to one register tile.
GLUFUSE_INLINE void PrefetchShare(const ValuePrefetch& ahead, size_t top, size_t rows, size_t left,
                                  size_t width, size_t head_dim) {
  if (ahead.results.bytes == 0) return;
  const auto prefetch = [&](const PrefetchRange& some) GLUFUSE_INLINE_LAMBDA {
    const size_t begin = left * sizeof(float);
    const size_t end =
        left + width < head_dim ? Min(some.bytes, (left + width) * sizeof(float)) : some.bytes;
    for (size_t row = top; row < top + rows && begin < end; ++row) {
      for (size_t byte = begin; byte < end; byte += kCacheLine) {
        Prefetch<2>(some.address + row * some.stride + byte);
      }
    }
  };
  prefetch(ahead.results);
  prefetch(ahead.next_queries);
}

template <bool QueriesAreRows>
void MultiplyAll(const Scores& weights, const FloatRows& values, const Totals& totals,
                 const ValuePrefetch& all_ahead) {
  const PrefetchRange ahead = all_ahead.values;
  // Values that lie far apart, or across cache lines, evict each other from the L1 cache. So the
  // first tile of a strip, which is then a full one, copies the strip for the others.
  const bool copies = !QueriesAreRows && weights.rows >= 2 * kValueTileRows;
  alignas(kCacheLine) float spare[QueriesAreRows ? 1 : kKeyTile * kValueVectors * kLanes];
  ValueTile tile;
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.sum_stride = totals.stride;
  tile.out_stride = totals.out_stride;
  size_t prefetched = 0;
  for (size_t left = 0, width; left < values.head_dim; left += width) {
    const size_t vectors = NextTileSize((values.head_dim - left + kLanes - 1) / kLanes,
                                        VectorsFor(weights.rows, QueriesAreRows));
    width = vectors * kLanes;
    // Prefill prefetches only to the end of the next strip, because prefetching everything at once
    // would stall it.
    const size_t end_of_next_strip = (left + 2 * width) * sizeof(float) + kCacheLine;
    const size_t wanted = QueriesAreRows ? ahead.bytes : Min(ahead.bytes, end_of_next_strip);
    tile.values = values.data + left;
    tile.value_stride = values.stride;
    tile.copy = copies ? spare : nullptr;
    for (size_t top = 0, rows; top < weights.rows; top += rows) {
      rows = NextTileSize(weights.rows - top, kValueTileRows);
      tile.weights = weights.values + (QueriesAreRows ? top * weights.stride : top);
      tile.decays = totals.decays ? totals.decays + top : nullptr;
      tile.factors = totals.factors ? totals.factors + top : nullptr;
      tile.sums = totals.data + top * totals.stride + left;
      tile.out = totals.out + top * totals.out_stride + left;
      // Once everything is prefetched, a tile prefetches its own weights, which needs no branch in
      // the loop.
      const bool prefetches = prefetched < wanted;
      tile.ahead =
          prefetches ? ahead.address + prefetched : reinterpret_cast<uintptr_t>(weights.values);
      tile.ahead_stride = prefetches ? ahead.stride : 0;
      if (prefetches) prefetched += QueriesAreRows ? vectors * sizeof(Floats) : kCacheLine;
      if constexpr (!QueriesAreRows)
        PrefetchShare(all_ahead, top, rows, left, width, values.head_dim);
      MultiplyRows<QueriesAreRows>(tile, rows, vectors);
      if (tile.copy) tile.values = spare, tile.value_stride = width, tile.copy = nullptr;
    }
  }
}

// Takes one register tile of rows through `strips` whole strips, and prefetches the next tile's
// results.
__attribute__((noinline)) void MultiplyStrips(ValueTile tile, size_t strips, PrefetchRange results,
                                              PrefetchRange queries) {
  constexpr size_t kWidth = kValueVectors * kLanes, kBytes = kWidth * sizeof(float);
  for (size_t byte = 0; byte < strips * kBytes; byte += kBytes) {
    GLUFUSE_UNROLL
    for (size_t row = 0; row < kValueTileRows; ++row) {
      GLUFUSE_UNROLL
      for (size_t line = 0; line < kBytes; line += kCacheLine) {
        Prefetch<2>(results.address + row * results.stride + byte + line);
        Prefetch<2>(queries.address + row * queries.stride + byte + line);
      }
    }
    MultiplyTileInline<false, false, kValueTileRows, kValueVectors>(tile);
    tile.values += kWidth;
    tile.out += kWidth;
  }
}

// For many queries on so few values that those stay in the cache. A register tile then takes so
// little time that its setup matters, and the results are best written in order.
void MultiplyInOrder(const Scores& weights, const FloatRows& values, const Totals& totals,
                     const ValuePrefetch& ahead) {
  constexpr size_t kWidth = kValueVectors * kLanes;
  ValueTile tile = {};
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.value_stride = values.stride;
  tile.sums = totals.data;
  tile.out_stride = totals.out_stride;
  tile.ahead = reinterpret_cast<uintptr_t>(weights.values);
  for (size_t top = 0; top < weights.rows; top += kValueTileRows) {
    const size_t rows = Min(kValueTileRows, weights.rows - top);
    const size_t strips = rows == kValueTileRows ? values.head_dim / kWidth : 0;
    tile.weights = weights.values + top;
    tile.factors = totals.factors + top;
    const auto move_to = [&](size_t left) {
      tile.values = values.data + left;
      tile.out = totals.out + top * totals.out_stride + left;
    };
    PrefetchRange results = ahead.results, queries = ahead.next_queries;
    results.address += (top + kValueTileRows) * results.stride;
    queries.address += top * queries.stride;
    move_to(0);
    MultiplyStrips(tile, strips, results, queries);
    for (size_t left = strips * kWidth; left < values.head_dim; left += kWidth) {
      move_to(left);
      MultiplyRows<false>(tile, rows, Min(kWidth, values.head_dim - left) / kLanes);
    }
  }
}

// For a few rows on at most one vector of each value. The keys are spread over several sums,
// because each FMA would otherwise wait for the previous one.
template <size_t Rows>
__attribute__((noinline)) void MultiplyNarrow(const ValueTile& tile, size_t lanes) {
  constexpr size_t kChains = Rows <= 2 ? 4 : 2;
  Floats sums[Rows][kChains] = {};
  const float *weights = tile.weights, *values = tile.values;
  const size_t keys = tile.keys, weight_stride = tile.weight_stride, stride = tile.value_stride;
  const auto add = [&](size_t key, size_t chain) GLUFUSE_INLINE_LAMBDA {
    const Floats value = Read<Float32>(values + key * stride, lanes);
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      sums[row][chain] = Fma(Splat(weights[row * weight_stride + key]), value, sums[row][chain]);
    }
  };
  size_t key = 0;
  for (; key + kChains <= keys; key += kChains) {
    GLUFUSE_UNROLL
    for (size_t chain = 0; chain < kChains; ++chain) add(key + chain, chain);
  }
  for (; key < keys; ++key) add(key, 0);
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    Floats sum = sums[row][0];
    GLUFUSE_UNROLL
    for (size_t chain = 1; chain < kChains; ++chain) sum += sums[row][chain];
    float* total = tile.sums + row * tile.sum_stride;
    Store(NextTotal(sum, tile.decays ? tile.decays + row : nullptr, total), total);
  }
}

// Multiplies the values from column `left` to their end, which is at most one vector further.
void MultiplyLastVector(const Scores& weights, const FloatRows& values, size_t left,
                        const Totals& totals) {
  ValueTile tile = {};
  tile.values = values.data + left;
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.value_stride = values.stride;
  tile.sum_stride = totals.stride;
  for (size_t top = 0; top < weights.rows;) {
    tile.weights = weights.values + top * weights.stride;
    tile.decays = totals.decays ? totals.decays + top : nullptr;
    tile.sums = totals.data + top * totals.stride + left;
    top += WithConstant<4, true>(NextTileSize(weights.rows - top, 4), [&](auto rows) {
      MultiplyNarrow<decltype(rows)::value>(tile, values.head_dim - left);
    });
  }
}

// For queries that are rows, on values whose head_dim is whole vectors.
void MultiplyFew(const Scores& weights, const FloatRows& values, Totals totals,
                 PrefetchRange ahead) {
  // The values come from main memory, so all passes over a few of them run before the next few are
  // read.
  constexpr size_t kKeysOfAPass = 16;
  constexpr float kNoDecays[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  static_assert(kMaxFewRows <= sizeof kNoDecays / sizeof(float));
  const bool is_one_pass =
      values.head_dim <= VectorsFor(weights.rows, true) * kLanes && weights.rows <= kValueTileRows;
  const size_t step = is_one_pass ? weights.keys : kKeysOfAPass;
  for (size_t first = 0; first < weights.keys; first += step) {
    Scores some = weights;
    some.values += first;
    some.keys = Min(step, weights.keys - first);
    MultiplyAll<true>(some, {values.data + first * values.stride, values.stride, values.head_dim},
                      totals,
                      {{ahead.address + first * ahead.stride, ahead.stride, ahead.bytes}, {}, {}});
    totals.decays = kNoDecays;
  }
}

// For many queries. Without decays the last vector may be partial: it then overlaps the one before
// it, whose results it writes again.
void MultiplyMany(const Scores& weights, const FloatRows& values, Totals totals,
                  const ValuePrefetch& ahead) {
  const bool stay_cached = weights.keys * values.stride * sizeof(float) <= kCachedValueBytes;
  const auto multiply =
      totals.factors && !totals.decays && stay_cached ? MultiplyInOrder : MultiplyAll<false>;
  const size_t whole = values.head_dim / kLanes * kLanes, last = values.head_dim - kLanes;
  multiply(weights, {values.data, values.stride, whole}, totals, ahead);
  if (whole == values.head_dim) return;
  totals.data += last;
  totals.out += last;
  multiply(weights, {values.data + last, values.stride, kLanes}, totals, {});
}

void MultiplyValues(const Scores& weights, const FloatRows& values, const Totals& totals,
                    const ValuePrefetch& ahead) {
  if (!weights.queries_are_rows) return MultiplyMany(weights, values, totals, ahead);
  const size_t whole = values.head_dim > kLanes ? values.head_dim / kLanes * kLanes : 0;
  if (whole) MultiplyFew(weights, {values.data, values.stride, whole}, totals, ahead.values);
  if (whole < values.head_dim) MultiplyLastVector(weights, values, whole, totals);
}

// Each SIMD lane holds one query, and each value is broadcast. So no lane is wasted, whatever
// head_dim is.
template <size_t Columns, size_t Vectors>
__attribute__((noinline)) void MultiplyTransposedTile(const ValueTile& tile) {
  Floats sums[Columns][Vectors] = {};
  const float *weights = tile.weights, *values = tile.values;
  const size_t weight_stride = tile.weight_stride, value_stride = tile.value_stride;
  const size_t ahead_stride = tile.ahead_stride;
  uintptr_t ahead = tile.ahead;
  Repeat<1>(tile.keys, [&](size_t) GLUFUSE_INLINE_LAMBDA {
    Prefetch<2>(ahead);
    AddOuterProduct<Columns, Vectors>(
        [&](size_t d, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[d][v]; },
        [&](size_t d) GLUFUSE_INLINE_LAMBDA { return values[d]; },
        [&](size_t v) GLUFUSE_INLINE_LAMBDA { return Load<Floats>(weights + v * kLanes); });
    weights += weight_stride;
    values += value_stride;
    ahead += ahead_stride;
    Pin(weights), Pin(values), Pin(ahead);
  });
  const float* const decays = tile.decays;
  float* const totals = tile.sums;
  GLUFUSE_UNROLL
  for (size_t d = 0; d < Columns; ++d) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      Settle(sums[d][v]);
      float* total = totals + d * weight_stride + v * kLanes;
      Store(NextTotal<Floats>(sums[d][v], decays ? decays + v * kLanes : nullptr, total), total);
    }
  }
}

void MultiplyValuesTransposed(const Scores& weights, const FloatRows& values, const float* decays,
                              float* sums, const ValuePrefetch& ahead) {
  constexpr size_t kLineFloats = kCacheLine / sizeof(float);
  ValueTile tile = {};
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.value_stride = values.stride;
  tile.ahead_stride = ahead.values.stride;
  ForEachQueryTile(weights.rows, [&](size_t top, auto vectors) {
    constexpr size_t kVectors = decltype(vectors)::value;
    tile.weights = weights.values + top;
    tile.decays = decays ? decays + top : nullptr;
    for (size_t d = 0; d < values.head_dim;) {
      tile.values = values.data + d;
      tile.sums = sums + d * weights.stride + top;
      tile.ahead = ahead.values.address + d * sizeof(float);
      if (d % kLineFloats == 0)
        PrefetchShare(ahead, top, kVectors * kLanes, d, kLineFloats, values.head_dim);
      d += WithConstant<ScalarsFor(kVectors), false>(values.head_dim - d, [&](auto columns) {
        MultiplyTransposedTile<decltype(columns)::value, kVectors>(tile);
      });
    }
  });
}

}  // namespace
}  // namespace glufuse
