// Applies masks, causal limits and sliding windows to a tile of scores.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr float kInfinity = __builtin_inff(), kLowest = -__FLT_MAX__;

struct Boolean {
  using Element = uint8_t;
  static GLUFUSE_INLINE Floats Read(const uint8_t* from) { return ToFloats((Ints)Load8(from)); }
};

// Calls body(read), where read(row, key, lanes) returns a vector of the mask's entries for this
// tile.
template <class Body>
GLUFUSE_INLINE void WithEntries(const MaskRows& mask, Body body) {
  const auto with = [&](auto format) GLUFUSE_INLINE_LAMBDA {
    using Format = decltype(format);
    body([&](size_t row, size_t key, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const auto* entries = reinterpret_cast<const typename Format::Element*>(mask.rows[row]);
      if (mask.is_uniform) return Splat(float(*entries));
      return Read<Format>(entries + mask.first_key + key, lanes);
    });
  };
  mask.is_boolean ? with(Boolean{}) : with(Float32{});
}

void Mask(const Scores& scores, const MaskRows& mask, float fill) {
  const bool selects = mask.is_boolean, adds_fill = mask.adds_fill;
  const Floats factor = Splat(mask.factor);
  const auto apply = [=](Floats entries, float* at) GLUFUSE_INLINE_LAMBDA {
    const Floats score = Load<Floats>(at);
    const Floats hidden = adds_fill ? score + fill : Splat(fill);
    Store(!selects ? score + entries * factor : entries != 0 ? score : hidden, at);
  };
  WithEntries(mask, [&](auto read) GLUFUSE_INLINE_LAMBDA {
    for (size_t row = 0; row < scores.rows; row += scores.queries_are_rows ? 1 : kLanes) {
      for (size_t key = 0; key < scores.keys; key += kLanes) {
        const size_t lanes = Min(kLanes, scores.keys - key);
        if (scores.queries_are_rows) {
          apply(read(row, key, lanes), scores.values + row * scores.stride + key);
          continue;
        }
        Floats square[kLanes];
        for (size_t i = 0; i < kLanes; ++i) square[i] = read(row + i, key, lanes);
        Transpose(square);
        for (size_t i = 0; i < lanes; ++i) {
          apply(square[i], scores.values + (key + i) * scores.stride + row);
        }
      }
    }
  });
}

Range RangeOf(const MaskRows& mask, size_t rows, size_t keys) {
  Floats low = Splat(kInfinity), high = -low;
  Ints is_nan = {};
  WithEntries(mask, [&](auto read) GLUFUSE_INLINE_LAMBDA {
    for (size_t row = 0; row < rows; ++row) {
      if (row && mask.rows[row] == mask.rows[row - 1]) continue;
      Floats row_low = Splat(kInfinity), row_high = -row_low;
      ForEachVector(keys, [&](size_t key, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        Floats entries = read(row, key, lanes);
        if (lanes < kLanes) entries = LaneNumbers() < int32_t(lanes) ? entries : Splat(entries[0]);
        row_low = Min(entries, row_low);
        row_high = Max(entries, row_high);
        is_nan |= entries != entries;
      });
      low = Min(row_low, low);
      high = Max(row_high, high);
    }
  });
  if (Reduce(is_nan, kPlus)[0]) return {-kInfinity, kInfinity};
  low = Reduce(low, [](Floats a, Floats b) { return Min(a, b); });
  return {low[0] * mask.factor, Reduce(high, Max)[0] * mask.factor};
}

void ApplyWindows(const Scores& scores, const Windows& windows) {
  const bool adds = windows.adds_lowest;
  const auto apply = [=](Ints key, Ints begin, Ints end, float* at) GLUFUSE_INLINE_LAMBDA {
    const Floats score = Load<Floats>(at), hidden = adds ? score + kLowest : Splat(-kInfinity);
    Store((Words)(key - begin) < (Words)(end - begin) ? score : hidden, at);
  };
  for (size_t row = 0; row < scores.rows && scores.queries_are_rows; ++row) {
    for (size_t key = 0; key < scores.keys; key += kLanes) {
      apply(LaneNumbers() + int32_t(key), Ints{} + windows.begin[row], Ints{} + windows.end[row],
            scores.values + row * scores.stride + key);
    }
  }
  for (size_t row = 0; row < scores.rows && !scores.queries_are_rows; row += kLanes) {
    const Ints begin = Load<Ints>(windows.begin + row), end = Load<Ints>(windows.end + row);
    for (size_t key = 0; key < scores.keys; ++key) {
      apply(Ints{} + int32_t(key), begin, end, scores.values + key * scores.stride + row);
    }
  }
}

}  // namespace
}  // namespace glufuse
