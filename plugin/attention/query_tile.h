// One pass of the streaming softmax, for a tile of queries that share their keys and values.
#pragma once

#include <cfloat>

#include "attention/layout.h"
#include "kernels/dispatch.h"

namespace glufuse {

// The `group` heads from `first_head` on share their keys and values. Row r is head r % group of
// query r / group.
struct QueryRows {
  size_t batch, first_head, group;
  Span rows;
};

// Calls body(row, head, query) on each row, without a division for each.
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

  // A row whose keys are all masked has scores near the lowest float, or a sum that is NaN.
  bool is_ordinary() const { return sum > 0 && maximum > -FLT_MAX / 2; }
};

inline size_t PaddedHeadDim(size_t head_dim) { return RoundUp(head_dim, kAttentionStep); }

class QueryTile {
 public:
  // passes/glufuse/families/attention/plan.py has the same formula.
  static size_t ScratchBytes(size_t rows, size_t head_dim, size_t value_head_dim);

  // `keeps_keys` says that the previous tile in this scratch had the same keys. `has_all_keys` says
  // that these queries' keys are not divided among several tiles.
  QueryTile(const InstructionSet& set, const AttentionProblem& problem, const QueryRows& rows,
            Layout layout, float* scratch, bool keeps_keys, bool has_all_keys);

  // Attends to the visible keys within `part`, which must start at a multiple of kKeyTile.
  void Attend(Span part);
  // Whether Attend has written the results itself. Otherwise Row returns them.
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
  void PrefetchAhead(const QueryRows& rows);
  void PackKeys();
  void AttendFrom(Span keys);
  void Restart();
  void Sweep(Span keys);
  void Step(Span tile, const Ranges& ranges);
  void ScorePackedKeys();
  void MultiplyValues(Span tile);
  void MultiplyChannels(Span tile);
  // Finds what each row's sums are multiplied by in the end. Returns false if a row needs a guard.
  bool FindFactors(float* factors) const;
  void ApplyWindows(Span tile);
  FloatRows Read(const HeadsView& heads, const char* first, Span tile);
  FloatRows ReadTransposed(const HeadsView& heads, const char* first, size_t keys);

  Ranges RangesOf(Span tile);
  float HighestScore(const Ranges& ranges, float unmasked) const;
  bool IsNegligible(Span tile, const Ranges& ranges);
  float LowestMaximum() const;

  const AttentionKernels& kernels_;
  Microkernel multiply_;
  const AttentionProblem& problem_;
  Layout layout_;
  const char *first_query_, *keys_, *values_;
  // Set if the product with the values can write the results directly.
  float* results_ = nullptr;
  Scores scores_;
  FloatRows queries_;
  float *sums_, *staged_;
  size_t sum_stride_;
  size_t step_;              // How many keys are taken at a time.
  size_t last_key_end_ = 0;  // Where the keys of the current sweep end.
  bool may_skip_;
  bool has_sums_ = false, is_finished_ = false;
  bool transposes_sums_;  // Whether the sums lie as [head_dim][query] until Attend ends.
  std::optional<float> largest_query_;
  Span spans_[kMaxQueryRows];
  MaskRows bias_, keep_, mask_;
  RunningSoftmax running_;
  ValuePrefetch ahead_ = {};
};

}  // namespace glufuse
