// The product of softmax weights and values.
#pragma once

#include "kernels/attention/products.h"

namespace glufuse {
namespace {

// Half of a small L1 cache. Up to this size, reading all the values for each register tile of rows
// beats copying them.
constexpr size_t kCachedValueBytes = 16 << 10;

struct Weighing {
  const float *weights, *values, *decays, *factors;
  float *sums, *out, *copy;  // `out` is only for many rows
  size_t keys, weight_stride, value_stride, sum_stride, out_stride;
  uintptr_t ahead;
  size_t ahead_stride;
};

// total * decay + sum, where the decay is one float or a vector. Without one, it is the sum.
template <class Decay = float>
GLUFUSE_INLINE Floats NextTotal(Floats sum, const float* decay, const float* total) {
  if (decay) sum = Fma(Load<Floats>(total), Load<Decay>(decay) - Floats{}, sum);
  // Adding zero drops a zero's sign, as a hidden tile does in the plans that visit one.
  return sum + 0.0f;
}

// With Copies it also saves the values that it reads, side by side.
template <bool IsFew, bool Copies, size_t Rows, size_t Vectors>
GLUFUSE_INLINE void WeighInline(const Weighing& tile) {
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
  const float* const factors = IsFew ? nullptr : tile.factors;
  float* const out = IsFew ? totals : tile.out;
  const size_t stride = tile.sum_stride, out_stride = IsFew ? stride : tile.out_stride;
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

template <bool IsFew, bool Copies, size_t Rows, size_t Vectors>
__attribute__((noinline)) void WeighTile(const Weighing& tile) {
  WeighInline<IsFew, Copies, Rows, Vectors>(tile);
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

// The part of the results and of the next queries that goes with one register tile.
GLUFUSE_INLINE void FetchShare(const WeighingAhead& ahead, size_t top, size_t rows, size_t left,
                               size_t width, size_t depth) {
  if (ahead.results.bytes == 0) return;
  const auto fetch = [&](const RowsAhead& some) GLUFUSE_INLINE_LAMBDA {
    const size_t begin = left * sizeof(float);
    const size_t end =
        left + width < depth ? Least(some.bytes, (left + width) * sizeof(float)) : some.bytes;
    for (size_t row = top; row < top + rows && begin < end; ++row) {
      for (size_t byte = begin; byte < end; byte += kCacheLine) {
        Prefetch<2>(some.address + row * some.stride + byte);
      }
    }
  };
  fetch(ahead.results);
  fetch(ahead.next_queries);
}

template <bool IsFew>
void WeighAll(const Scores& weights, const FloatRows& values, const Totals& totals,
              const WeighingAhead& all_ahead) {
  const RowsAhead ahead = all_ahead.values;
  // Values that lie far apart, or across cache lines, push each other out of the L1 cache. So a
  // strip's first tile, which is then a full one, copies the strip for the others.
  const bool copies = !IsFew && weights.rows >= 2 * kWeighedRows;
  alignas(kCacheLine) float spare[IsFew ? 1 : kKeyTile * kValueVectors * kLanes];
  Weighing tile;
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.sum_stride = totals.stride;
  tile.out_stride = totals.out_stride;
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
      tile.decays = totals.decays ? totals.decays + top : nullptr;
      tile.factors = totals.factors ? totals.factors + top : nullptr;
      tile.sums = totals.data + top * totals.stride + left;
      tile.out = totals.out + top * totals.out_stride + left;
      // Once all is fetched, a tile asks for what it has already.
      const bool fetches = fetched < wanted;
      tile.ahead = fetches ? ahead.address + fetched : reinterpret_cast<uintptr_t>(weights.values);
      tile.ahead_stride = fetches ? ahead.stride : 0;
      if (fetches) fetched += IsFew ? vectors * sizeof(Floats) : kCacheLine;
      if constexpr (!IsFew) FetchShare(all_ahead, top, rows, left, width, values.depth);
      WeighRows<IsFew>(tile, rows, vectors);
      if (tile.copy) tile.values = spare, tile.value_stride = width, tile.copy = nullptr;
    }
  }
}

// One register tile of rows through `strips` whole strips. It prefetches the next tile's results.
__attribute__((noinline)) void WeighStrips(Weighing tile, size_t strips, RowsAhead results,
                                           RowsAhead queries) {
  constexpr size_t kWidth = kValueVectors * kLanes, kBytes = kWidth * sizeof(float);
  for (size_t byte = 0; byte < strips * kBytes; byte += kBytes) {
    GLUFUSE_UNROLL
    for (size_t row = 0; row < kWeighedRows; ++row) {
      GLUFUSE_UNROLL
      for (size_t line = 0; line < kBytes; line += kCacheLine) {
        Prefetch<2>(results.address + row * results.stride + byte + line);
        Prefetch<2>(queries.address + row * queries.stride + byte + line);
      }
    }
    WeighInline<false, false, kWeighedRows, kValueVectors>(tile);
    tile.values += kWidth;
    tile.out += kWidth;
  }
}

// Many rows on so few values that those stay in the cache. A register tile is then over so soon
// that its setup counts, and the results are best written in order.
void WeighInOrder(const Scores& weights, const FloatRows& values, const Totals& totals,
                  const WeighingAhead& ahead) {
  constexpr size_t kWidth = kValueVectors * kLanes;
  Weighing tile = {};
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.value_stride = values.stride;
  tile.sums = totals.data;
  tile.out_stride = totals.out_stride;
  tile.ahead = reinterpret_cast<uintptr_t>(weights.values);
  for (size_t top = 0; top < weights.rows; top += kWeighedRows) {
    const size_t rows = Least(kWeighedRows, weights.rows - top);
    const size_t strips = rows == kWeighedRows ? values.depth / kWidth : 0;
    tile.weights = weights.values + top;
    tile.factors = totals.factors + top;
    const auto move_to = [&](size_t left) {
      tile.values = values.data + left;
      tile.out = totals.out + top * totals.out_stride + left;
    };
    RowsAhead results = ahead.results, queries = ahead.next_queries;
    results.address += (top + kWeighedRows) * results.stride;
    queries.address += top * queries.stride;
    move_to(0);
    WeighStrips(tile, strips, results, queries);
    for (size_t left = strips * kWidth; left < values.depth; left += kWidth) {
      move_to(left);
      WeighRows<false>(tile, rows, Least(kWidth, values.depth - left) / kLanes);
    }
  }
}

// A few rows on one vector of each value, or a part of one. Keys take turns among several sums,
// since one FMA would otherwise wait for the last.
template <size_t Rows>
__attribute__((noinline)) void WeighNarrow(const Weighing& tile, size_t lanes) {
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

// From column `left` to the values' end, which is at most a vector further.
void WeighLastVector(const Scores& weights, const FloatRows& values, size_t left,
                     const Totals& totals) {
  Weighing tile = {};
  tile.values = values.data + left;
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.value_stride = values.stride;
  tile.sum_stride = totals.stride;
  for (size_t top = 0; top < weights.rows;) {
    tile.weights = weights.values + top * weights.stride;
    tile.decays = totals.decays ? totals.decays + top : nullptr;
    tile.sums = totals.data + top * totals.stride + left;
    top += WithHeight<4, true>(NextPiece(weights.rows - top, 4), [&](auto rows) {
      WeighNarrow<decltype(rows)::value>(tile, values.depth - left);
    });
  }
}

// A few rows, on values whose depth is whole vectors.
void WeighFew(const Scores& weights, const FloatRows& values, Totals totals, RowsAhead ahead) {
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
    WeighAll<true>(some, {values.data + first * values.stride, values.stride, values.depth}, totals,
                   {{ahead.address + first * ahead.stride, ahead.stride, ahead.bytes}, {}, {}});
    totals.decays = kNoDecays;
  }
}

void Weigh(const Scores& weights, const FloatRows& values, const Totals& totals,
           const WeighingAhead& ahead) {
  const bool stay_cached = weights.keys * values.stride * sizeof(float) <= kCachedValueBytes;
  if (totals.factors && !totals.decays && stay_cached) {
    return WeighInOrder(weights, values, totals, ahead);
  }
  if (!weights.is_few) return WeighAll<false>(weights, values, totals, ahead);
  const size_t whole = values.depth > kLanes ? values.depth / kLanes * kLanes : 0;
  if (whole) WeighFew(weights, {values.data, values.stride, whole}, totals, ahead.values);
  if (whole < values.depth) WeighLastVector(weights, values, whole, totals);
}

// Each lane holds one query, and each value is broadcast. So no lane is wasted at any depth.
template <size_t Depths, size_t Vectors>
__attribute__((noinline)) void WeighTransposedTile(const Weighing& tile) {
  Floats sums[Depths][Vectors] = {};
  const float *weights = tile.weights, *values = tile.values;
  const size_t weight_stride = tile.weight_stride, value_stride = tile.value_stride;
  const size_t ahead_stride = tile.ahead_stride;
  uintptr_t ahead = tile.ahead;
  Repeat<1>(tile.keys, [&](size_t) GLUFUSE_INLINE_LAMBDA {
    Prefetch<2>(ahead);
    AddOuterProduct<Depths, Vectors>(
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
  for (size_t d = 0; d < Depths; ++d) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      Settle(sums[d][v]);
      float* total = totals + d * weight_stride + v * kLanes;
      Store(NextTotal<Floats>(sums[d][v], decays ? decays + v * kLanes : nullptr, total), total);
    }
  }
}

void WeighTransposed(const Scores& weights, const FloatRows& values, const float* decays,
                     float* sums, const WeighingAhead& ahead) {
  constexpr size_t kLineFloats = kCacheLine / sizeof(float);
  Weighing tile = {};
  tile.keys = weights.keys;
  tile.weight_stride = weights.stride;
  tile.value_stride = values.stride;
  tile.ahead_stride = ahead.values.stride;
  ForEachQueryTile(weights.rows, [&](size_t top, auto vectors) {
    constexpr size_t kVectors = decltype(vectors)::value;
    tile.weights = weights.values + top;
    tile.decays = decays ? decays + top : nullptr;
    for (size_t d = 0; d < values.depth;) {
      tile.values = values.data + d;
      tile.sums = sums + d * weights.stride + top;
      tile.ahead = ahead.values.address + d * sizeof(float);
      if (d % kLineFloats == 0)
        FetchShare(ahead, top, kVectors * kLanes, d, kLineFloats, values.depth);
      d += WithHeight<ScalarsFor(kVectors), false>(values.depth - d, [&](auto depths) {
        WeighTransposedTile<decltype(depths)::value, kVectors>(tile);
      });
    }
  });
}

}  // namespace
}  // namespace glufuse
