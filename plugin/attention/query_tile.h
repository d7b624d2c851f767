// Some queries that share their keys and values, on one pass over those.
#pragma once

#include "attention/problem.h"

namespace glufuse {

// `group` heads from `first_head` on share their keys and values. Row r of them is head
// r % group of query r / group.
struct QueryRows {
  size_t batch, first_head, group;
  Span rows;
};

// A row's result over some of the keys, before it is divided by `sum`.
struct Partial {
  float* values;
  float maximum, sum;
};

inline size_t PaddedDepth(size_t depth) { return RoundUp(depth, kAttentionStep); }

class QueryTile {
 public:
  // passes/glufuse/tiling/attention.py has the same formula.
  static size_t ScratchBytes(size_t rows, size_t depth, size_t value_depth);

  QueryTile(const AttentionKernels& kernels, const Problem& problem, const QueryRows& rows,
            bool is_few, float* scratch);

  // Over those of its keys that lie in this part of all of them, which starts on a tile.
  void Attend(Span part);
  Partial Row(size_t row) const {
    return {sums_ + row * sum_stride_, running_.maxima[row], running_.sums[row]};
  }

 private:
  struct Ranges {
    Range bias, keep, mask;
  };

  void ReadQueries(const QueryRows& rows);
  void AttendFrom(Span keys);
  void Restart();
  void Sweep(Span keys);
  void Step(Span tile, const Ranges& ranges);
  void Confine(Span tile);
  bool IsInPlace(const Heads& heads, bool needs_padding) const;
  FloatRows Read(const Heads& heads, const char* first, Span tile, bool is_in_place);

  Ranges RangesOf(Span tile);
  float HighestScore(const Ranges& ranges, float unmasked) const;
  bool IsNegligible(Span tile, const Ranges& ranges);
  float LeastMaximum() const;

  const AttentionKernels& kernels_;
  const Problem& problem_;
  const char *keys_, *values_;
  Scores scores_;
  FloatRows queries_;
  float *sums_, *staged_;
  size_t sum_stride_;
  size_t step_;  // keys at a time
  bool may_skip_;
  bool has_sums_ = false;
  bool reads_keys_in_place_, reads_values_in_place_;
  std::optional<float> largest_query_;
  Span spans_[kMostQueryRows];
  MaskRows bias_, keep_, mask_;
  RunningSoftmax running_;
};

}  // namespace glufuse
