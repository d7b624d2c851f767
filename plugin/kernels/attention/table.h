// The steps of attention on one tile of scores, as a table for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

// Keys are taken in tiles of this many, from key 0. It is fixed so that the order of the
// additions, and so every bit of the result, is the same under any plan.
constexpr size_t kKeyTile = 64;
constexpr size_t kMaxQueryRows = 48;
// Scratch is padded to this many floats, which is whole vectors at every SIMD width.
constexpr size_t kAttentionStep = 16;

// In prefill each SIMD lane holds one query, and the scores lie as [key][query], so that no step
// has to sum lanes. In decode each query is a row. The scores then lie as [query][key], and may
// span several tiles of keys.
struct Scores {
  float* values;
  size_t rows, keys;
  size_t stride;
  bool queries_are_rows;
};

struct FloatRows {
  const float* data;
  size_t stride, head_dim;
};

// Rows at arbitrary addresses, which are multiplied by `factor` as they are read.
struct ScatteredRows {
  const float* rows[kMaxQueryRows];
  size_t count, head_dim;
  float factor;
};

// rows[i] = sums[i] * factors[i], in float32 or float16.
struct ResultRows {
  Type type;
  char* rows[kMaxQueryRows];
  float factors[kMaxQueryRows];
  size_t count;
};

// Rows to prefetch, one for each key. The address is not a pointer, because the rows may lie past
// the end of the tensor.
struct PrefetchRange {
  uintptr_t address;
  size_t stride, bytes;
};

// What the product with the values prefetches.
struct ValuePrefetch {
  PrefetchRange values;
  // With few keys, the queries and results are most of the memory traffic. These two have a row for
  // each query, and a size of 0 if they are not to be prefetched.
  PrefetchRange results, next_queries;
};

// For each query, out = (data * decay + weights . values) * factor.
struct Totals {
  float* data;
  size_t stride;
  const float* decays;   // If it is null, the earlier totals are not read.
  const float* factors;  // It may be null, and must be null if the queries are rows.
  float* out;            // It equals `data`, unless there are factors.
  size_t out_stride;
};

// A mask's entries for one tile: float32, or bytes that are 0 or 1.
struct MaskRows {
  // Each points at key 0. The last row is repeated to fill the array.
  const char* rows[kMaxQueryRows];
  bool is_boolean;
  bool is_uniform;  // Whether one entry is broadcast to all keys.
  // Whether a boolean mask adds `fill` to a hidden score instead of replacing it, so that a NaN
  // stays.
  bool adds_fill;
  float factor = 1;  // What the entries of a float mask are multiplied by. It is positive.
  size_t first_key;
};

// The minimum and maximum of a mask's entries. If one is NaN, the range is from minus to plus
// infinity.
struct Range {
  float low, high;
};

// For each query, the keys of a tile that it sees.
struct Windows {
  int32_t begin[kMaxQueryRows], end[kMaxQueryRows];
  // Whether the other scores get the lowest float added. Otherwise they become minus infinity.
  bool adds_lowest;
};

// The state of each query's softmax after the tiles so far.
struct RunningSoftmax {
  float maxima[kMaxQueryRows];  // These are never below the lowest finite float.
  float sums[kMaxQueryRows];    // The sums of exp(score - maximum).
  // The factor by which the last tile rescaled the earlier weights.
  float decays[kMaxQueryRows];
};

// A rotary embedding of the first 2 * `pairs` values of a row. Value i is paired with value i +
// `pairs`, or with its neighbour if they are interleaved.
struct Rotation {
  // They have the row's type, and `pairs` values for each row.
  const void *cosines, *sines;
  size_t pairs;
  bool interleaved;
};

// to = rotation(from) * factor, between float32 and float16.
struct RowCopy {
  Type from_type, to_type;
  const void* from;
  void* to;
  size_t head_dim;
  bool pads = false;  // Whether to pad each row with zeros to a whole vector.
  float factor = 1;
  Rotation rotation = {};
  size_t rows = 1, from_stride = 0, to_stride = 0;  // in bytes
};

struct AttentionKernels {
  size_t lanes;
  size_t max_few_rows;
  // The smallest head_dim whose values fill the register tile of `multiply_values`.
  size_t min_row_major_head_dim;
  void (*copy)(const RowCopy&);
  // Transposes rows to [head_dim][stride], where both axes are padded to whole vectors.
  void (*transpose)(const ScatteredRows&, float* out, size_t stride);
  // Computes Q K^T. The queries are padded rows in decode, and are transposed in prefill.
  void (*score)(const Scores&, const FloatRows& queries, const FloatRows& keys, PrefetchRange);
  void (*softcap)(const Scores&, float limit);  // limit * tanh(score)
  // Adds a float mask. Where a boolean one is 0, the score becomes `fill`.
  void (*mask)(const Scores&, const MaskRows&, float fill);
  void (*apply_windows)(const Scores&, const Windows&);
  // Turns the scores into softmax weights, and updates the running maxima and sums.
  void (*softmax)(const Scores&, RunningSoftmax&);
  // Computes P V. In prefill the values' head_dim must be whole vectors, or
  // there must be no decays and at least one vector.
  void (*multiply_values)(const Scores&, const FloatRows& values, const Totals&,
                          const ValuePrefetch&);
  // Computes P V in prefill for any head_dim. The totals lie like the weights, as
  // [head_dim][query].
  void (*multiply_values_transposed)(const Scores&, const FloatRows& values, const float* decays,
                                     float* sums, const ValuePrefetch&);
  // For totals that lie that way: out = totals * factors[query] + added. `added` may be null.
  void (*scale_transposed)(const Scores&, const FloatRows& totals, const float* factors,
                           const float* added, float* out, size_t out_stride);
  // Turns such transposed totals into padded rows.
  void (*untranspose)(const Scores&, const float* sums, size_t head_dim, float* out, size_t stride);
  void (*store)(const FloatRows& sums, const ResultRows&);
  Range (*range)(const MaskRows&, size_t rows, size_t keys);
  // Returns the largest magnitude, which is not finite if any value is not.
  float (*largest)(Type, const void* data, size_t stride, size_t rows, size_t head_dim);
};

}  // namespace glufuse
