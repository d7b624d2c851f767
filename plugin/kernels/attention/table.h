// The steps of attention on one tile of scores, as a table for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

// Keys are taken in tiles of this many, from key 0. It is fixed so that the order of the
// additions, and so every bit of the result, is the same under any plan.
constexpr size_t kKeyTile = 64;
constexpr size_t kMostQueryRows = 48;
// Scratch is padded to this many floats: a whole vector at every width.
constexpr size_t kAttentionStep = 16;

// Many queries lie across the lanes, as [key][query], so that no step needs a sum of lanes.
// A few lie as [query][key], and may take several tiles of keys at once.
struct Scores {
  float* values;
  size_t rows, keys;
  size_t stride;
  bool is_few;
};

struct FloatRows {
  const float* data;
  size_t stride, depth;
};

// Each is to be multiplied by `factor`.
struct ScatteredRows {
  const float* rows[kMostQueryRows];
  size_t count, depth;
  float factor;
};

// rows[i] = sums[i] * factors[i], in float32 or float16.
struct ResultRows {
  Type type;
  char* rows[kMostQueryRows];
  float factors[kMostQueryRows];
  size_t count;
};

// Rows to prefetch, one for each key. An address, not a pointer: they may lie past the tensor.
struct RowsAhead {
  uintptr_t address;
  size_t stride, bytes;
};

// What the product with the values prefetches.
struct WeighingAhead {
  RowsAhead values;
  // With few keys, queries and results are most of the memory traffic. These have a row for each
  // query, and no bytes if they are not wanted.
  RowsAhead results, next_queries;
};

// For each query, out = (data * decay + weights . values) * factor.
struct Totals {
  float* data;
  size_t stride;
  const float* decays;   // or null, and the earlier totals are not read
  const float* factors;  // or null. Only for many rows.
  float* out;            // `data` again, unless there are factors
  size_t out_stride;
};

// A mask's entries for one tile: float32, or bytes that are 0 or 1.
struct MaskRows {
  const char* rows[kMostQueryRows];  // at key 0; the last is repeated to the end
  bool is_boolean;
  bool is_uniform;  // one entry serves all keys
  bool adds_fill;   // to a score that a boolean mask hides, so that a NaN stays
  size_t first_key;
};

// It is all numbers if there is a NaN.
struct Range {
  float low, high;
};

// For each query, the keys of a tile that it sees.
struct Windows {
  int32_t begin[kMostQueryRows], end[kMostQueryRows];
  bool adds_lowest;  // to the other scores, which otherwise become minus infinity
};

// Of each query, so far.
struct RunningSoftmax {
  float maxima[kMostQueryRows];  // never below the lowest finite float
  float sums[kMostQueryRows];    // of exp(score - maximum)
  float decays[kMostQueryRows];  // what the last tile multiplied the earlier weights by
};

// Turns `pairs` pairs of a row: its first two runs of that length, or its first neighbours.
struct Rotation {
  const void *cosines, *sines;  // of the row's type, with `pairs` values for each row
  size_t pairs;
  bool interleaved;
};

// to = rotation(from) * factor, between float32 and float16.
struct RowCopy {
  Type from_type, to_type;
  const void* from;
  void* to;
  size_t depth;
  bool pads = false;  // with zeros, to a whole vector
  float factor = 1;
  Rotation rotation = {};
  size_t rows = 1, from_stride = 0, to_stride = 0;  // in bytes
};

struct AttentionKernels {
  size_t lanes;
  size_t most_few_rows;
  size_t min_row_major_depth;  // of values that fill the register tile of `weigh`
  void (*copy)(const RowCopy&);
  // To [depth][stride]. There the rows and their depth are padded to whole vectors.
  void (*transpose)(const ScatteredRows&, float* out, size_t stride);
  // A few queries are padded rows. Many are transposed.
  void (*score)(const Scores&, const FloatRows& queries, const FloatRows& keys, RowsAhead);
  void (*cap)(const Scores&, float limit);  // limit * tanh(score)
  // Adds a float mask. Where a boolean one is 0, the score becomes `fill`.
  void (*mask)(const Scores&, const MaskRows&, float fill);
  void (*confine)(const Scores&, const Windows&);
  // Turns the scores into weights.
  void (*soften)(const Scores&, RunningSoftmax&);
  // For many rows the values' depth must be whole vectors.
  void (*weigh)(const Scores&, const FloatRows& values, const Totals&, const WeighingAhead&);
  // The same for many rows and any depth. The totals lie like the weights, as [depth][query].
  void (*weigh_transposed)(const Scores&, const FloatRows& values, const float* decays, float* sums,
                           const WeighingAhead&);
  // From such sums to padded rows.
  void (*untranspose)(const Scores&, const float* sums, size_t depth, float* out, size_t stride);
  void (*store)(const FloatRows& sums, const ResultRows&);
  Range (*range)(const MaskRows&, size_t rows, size_t keys);
  // Of the magnitudes. It is not finite if one of them is not.
  float (*largest)(Type, const void* data, size_t stride, size_t rows, size_t depth);
};

}  // namespace glufuse
