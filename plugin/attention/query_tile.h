// Some queries that share their keys and values, on one pass over those.
#pragma once

#include <cfloat>

#include "attention/problem.h"
#include "kernels/dispatch.h"

namespace glufuse {

// `group` heads from `first_head` on share their keys and values. Row r of them is head
// r % group of query r / group.
struct QueryRows {
  size_t batch, first_head, group;
  Span rows;
};

// Calls body(row, head, query) on each row, with no division.
template <class Body>
void ForEachRow(const QueryRows& rows, Body body) {
  const size_t count = rows.rows.end - rows.rows.begin;
  size_t query = rows.rows.begin / rows.group, head = rows.rows.begin % rows.group;
  for (size_t row = 0; row < count; ++row) {
    body(row, rows.first_head + head, query);
    if (++head == rows.group) head = 0, ++query;
  }
}

// A row's result over some of the keys, before it is divided by `sum`.
struct Partial {
  float* values;
  float maximum, sum;

  // A row that is hidden has scores near the lowest float, or else a NaN.
  bool is_ordinary() const { return sum > 0 && maximum > -FLT_MAX / 2; }
};

inline size_t PaddedDepth(size_t depth) { return RoundUp(depth, kAttentionStep); }

// How the queries meet the keys.
enum class Layout {
  kFewQueries,   // each query is a row, as in decode
  kManyQueries,  // each SIMD lane holds one query, as in prefill
  // The same, but transposing all the queries would cost too much beside so few keys. So the keys
  // are packed like the weights of a projection, and only the scores are transposed.
  kFewKeys,
};

class QueryTile {
 public:
  // passes/glufuse/tiling/attention.py has the same formula.
  static size_t ScratchBytes(size_t rows, size_t depth, size_t value_depth);

  // It does not depend on the plan, since the layouts round differently.
  static Layout LayoutFor(const AttentionKernels& kernels, const Problem& problem, size_t group);

  // With `keeps_keys`, the last tile in this scratch had the same keys. With `has_all_keys`, no
  // other tile has a part of these queries' keys.
  QueryTile(const InstructionSet& set, const Problem& problem, const QueryRows& rows, Layout layout,
            float* scratch, bool keeps_keys, bool has_all_keys);

  // Over those of its keys that lie in this part of all of them, which starts on a tile.
  void Attend(Span part);
  // Whether Attend has written the results itself. Otherwise they are these rows.
  bool is_finished() const { return is_finished_; }
  Partial Row(size_t row) const {
    return {sums_ + row * sum_stride_, running_.maxima[row], running_.sums[row]};
  }

 private:
  struct Ranges {
    Range bias, keep, mask;
  };

  void FindSpans(const QueryRows& rows);
  void ReadQueries(const QueryRows& rows);
  void FetchAhead(const QueryRows& rows);
  void PackKeys();
  void AttendFrom(Span keys);
  void Restart();
  void Sweep(Span keys);
  void Step(Span tile, const Ranges& ranges);
  void ScorePackedKeys();
  void Weigh(Span tile);
  void Confine(Span tile);
  FloatRows Read(const Heads& heads, const char* first, Span tile);

  Ranges RangesOf(Span tile);
  float HighestScore(const Ranges& ranges, float unmasked) const;
  bool IsNegligible(Span tile, const Ranges& ranges);
  float LeastMaximum() const;

  const AttentionKernels& kernels_;
  Microkernel multiply_;
  const Problem& problem_;
  Layout layout_;
  const char *first_query_, *keys_, *values_;
  float* results_ = nullptr;  // if the product with the values can write them
  Scores scores_;
  FloatRows queries_;
  float *sums_, *staged_;
  size_t sum_stride_;
  size_t step_;              // keys at a time
  size_t last_key_end_ = 0;  // of the current sweep
  bool may_skip_;
  bool has_sums_ = false, is_finished_ = false;
  bool transposes_sums_;  // until Attend ends, they lie as [depth][query]
  std::optional<float> largest_query_;
  Span spans_[kMostQueryRows];
  MaskRows bias_, keep_, mask_;
  RunningSoftmax running_;
  WeighingAhead ahead_ = {};
};

}  // namespace glufuse
