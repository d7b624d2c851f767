#include "attention/query_tile.h"

#include <cfloat>
#include <cmath>

#include "host/prefetch.h"

namespace glufuse {
namespace {

constexpr size_t kKeysAhead = 16;

// A softcap divides the scores before it takes their tanh.
float ScoreFactor(const AttentionProblem& problem) {
  return problem.softcap > 0 ? problem.scale / problem.softcap : problem.scale;
}

void Locate(const HeadsView& mask, const QueryRows& rows, MaskRows& located) {
  if (!mask.data) return;
  ForEachRow(rows, [&](size_t row, size_t head, size_t query) {
    located.rows[row] = mask.At(rows.batch, head, query);
  });
  const size_t count = rows.rows.end - rows.rows.begin;
  std::fill(located.rows + count, std::end(located.rows), located.rows[count - 1]);
  located.is_boolean = mask.type == Type::kBool;
  located.is_uniform = mask.head_dim == 1;
}

const char* SharedHead(const HeadsView& shared, const AttentionProblem& problem,
                       const QueryRows& rows) {
  return shared.At(rows.batch, rows.first_head / (problem.result.heads / shared.heads), 0);
}

template <bool ToWrite>
void PrefetchRows(const HeadsView& heads, const QueryRows& rows) {
  const size_t bytes = heads.head_dim * SizeOf(heads.type);
  ForEachRow(rows, [&](size_t, size_t head, size_t query) {
    PrefetchBytes<1, ToWrite>(heads.At(rows.batch, head, query), bytes);
  });
}

// Views a tile of heads whose channels come first as one row for each channel.
FloatRows Channels(const HeadsView& heads, const char* first, Span tile) {
  return {reinterpret_cast<const float*>(first) + tile.begin, heads.channel_stride / sizeof(float),
          tile.end - tile.begin};
}

void GatherChannels(const HeadsView& heads, const void* first, float* row) {
  for (size_t i = 0; i < heads.head_dim; ++i) {
    row[i] = *static_cast<const float*>(Offset(first, i * heads.channel_stride));
  }
}

PrefetchRange RangeAt(const HeadsView& heads, const char* first, size_t position) {
  return {reinterpret_cast<uintptr_t>(first) + position * heads.position_stride,
          heads.position_stride, heads.head_dim * SizeOf(heads.type)};
}

}  // namespace

size_t QueryTile::ScratchBytes(size_t rows, size_t head_dim, size_t value_head_dim) {
  const size_t a = PaddedHeadDim(head_dim), b = PaddedHeadDim(value_head_dim);
  return sizeof(float) *
         (RoundUp(rows, kAttentionStep) * (kKeyTile + a + b) + kKeyTile * std::max(a, b));
}

QueryTile::QueryTile(const InstructionSet& set, const AttentionProblem& problem,
                     const QueryRows& rows, Layout layout, float* scratch, bool keeps_keys,
                     bool has_all_keys)
    : kernels_(AttentionKernelsFor(set)),
      multiply_(set.floats->dense.multiply),
      problem_(problem),
      layout_(layout),
      first_query_(problem.query.At(rows.batch, rows.first_head, rows.rows.begin / rows.group)),
      keys_(SharedHead(problem.key, problem, rows)),
      values_(SharedHead(problem.value, problem, rows)),
      sum_stride_(PaddedHeadDim(problem.value.head_dim)),
      // Proving that a tile is hidden reads its keys. With few queries that is the whole cost, so
      // skipping would gain nothing.
      may_skip_(layout == Layout::kManyQueries && !problem.key.channel_stride &&
                !problem.value.channel_stride &&
                (problem.bias.data || problem.keep.data || problem.mask.data)) {
  const bool queries_are_rows = layout == Layout::kFewQueries;
  const size_t count = rows.rows.end - rows.rows.begin, room = RoundUp(count, kAttentionStep);
  const size_t head_dim = PaddedHeadDim(problem.query.head_dim);
  transposes_sums_ = layout == Layout::kManyQueries &&
                     (problem.value.channel_stride || problem.result.channel_stride ||
                      PrefersTransposedSums(kernels_, count, problem.value.head_dim));
  // The hardware prefetcher does best on a long run of keys followed by a long run of values.
  const bool is_in_place = IsInPlace(problem.key) && IsInPlace(problem.value);
  step_ = queries_are_rows && is_in_place ? room / count * kKeyTile : kKeyTile;
  staged_ = scratch;
  scratch += kKeyTile * std::max(head_dim, sum_stride_);
  scores_ = {scratch, count, 0, queries_are_rows ? step_ : room, queries_are_rows};
  queries_ = {scratch + room * kKeyTile, queries_are_rows ? head_dim : room,
              problem.query.head_dim};
  sums_ = scratch + room * (kKeyTile + head_dim);
  FindSpans(rows);
  PrefetchAhead(rows);
  if (layout != Layout::kFewKeys) ReadQueries(rows);
  if (layout == Layout::kFewKeys && !keeps_keys) PackKeys();
  const bool lie_alike =
      transposes_sums_ ? problem.result.channel_stride : IsInPlace(problem.result);
  if (has_all_keys && !queries_are_rows && lie_alike && rows.group == 1 && !problem.sinks) {
    results_ =
        reinterpret_cast<float*>(problem.result.At(rows.batch, rows.first_head, rows.rows.begin));
  }
  Locate(problem.bias, rows, bias_);
  Locate(problem.keep, rows, keep_);
  Locate(problem.mask, rows, mask_);
  bias_.adds_fill = mask_.adds_fill = false;
  bias_.factor = problem.bias_scale;
  keep_.adds_fill = problem.guard == Guard::kHiddenRows;
}

void QueryTile::FindSpans(const QueryRows& rows) {
  const Visibility& visibility = problem_.visibility;
  if (!visibility.is_causal) {
    std::fill_n(spans_, scores_.rows, visibility.Of(rows.batch, 0));
    return;
  }
  ForEachRow(rows, [&](size_t row, size_t head, size_t query) {
    const bool is_new_query = row == 0 || head == rows.first_head;
    spans_[row] = is_new_query ? visibility.Of(rows.batch, query) : spans_[row - 1];
  });
}

void QueryTile::PrefetchAhead(const QueryRows& rows) {
  const HeadsView &query = problem_.query, &result = problem_.result;
  if (query.channel_stride || result.channel_stride) return;
  if (problem_.visibility.keys > kKeyTile) return PrefetchRows<true>(result, rows);
  if (rows.group > 1) return;
  // With few keys, prefetching all these cache lines at once would take as long as missing them. So
  // the product with the values prefetches them bit by bit.
  ahead_.results = RangeAt(result, result.At(rows.batch, rows.first_head, 0), rows.rows.begin);
  ahead_.next_queries = RangeAt(query, first_query_, scores_.rows);
}

// Packs the keys as panels of [head_dim][key].
void QueryTile::PackKeys() {
  const size_t keys = problem_.visibility.keys, head_dim = problem_.key.head_dim;
  for (size_t first = 0; first < keys; first += kPanelColumns) {
    ScatteredRows panel{{}, kPanelColumns, head_dim, ScoreFactor(problem_)};
    for (size_t i = 0; i < kPanelColumns; ++i) {
      const char* key = keys_ + std::min(first + i, keys - 1) * problem_.key.position_stride;
      panel.rows[i] = reinterpret_cast<const float*>(key);
    }
    kernels_.transpose(panel, staged_ + first * PaddedHeadDim(head_dim), kPanelColumns);
  }
}

void QueryTile::ScorePackedKeys() {
  float* sums = const_cast<float*>(queries_.data);
  Product product = {};
  product.panel.type = Type::kFloat32;
  product.k_count = queries_.head_dim;
  product.rows = first_query_;
  product.row_count = scores_.rows;
  product.row_stride = problem_.query.position_stride;
  product.chunk_stride = sizeof(FloatChunk);
  product.sums = sums;
  ScatteredRows rows;
  rows.count = scores_.rows;
  rows.factor = 1;
  for (size_t row = 0; row < rows.count; ++row) rows.rows[row] = sums + row * kPanelColumns;
  for (size_t first = 0; first < scores_.keys; first += kPanelColumns) {
    product.panel.weights = staged_ + first * PaddedHeadDim(queries_.head_dim);
    product.next_read = reinterpret_cast<uintptr_t>(product.panel.weights);
    product.columns = rows.head_dim = std::min(kPanelColumns, scores_.keys - first);
    if (RoundUp(product.columns, kernels_.lanes) < kPanelColumns / 2) {
      // The GEMM microkernel would compute at least half a panel. Attention's own product, with the
      // roles of queries and keys swapped, wastes less.
      const FloatRows panel{static_cast<const float*>(product.panel.weights), kPanelColumns,
                            queries_.head_dim};
      kernels_.score({sums, product.columns, scores_.rows, kPanelColumns, false}, panel,
                     Read(problem_.query, first_query_, {0, scores_.rows}), {});
    } else {
      multiply_(product);
    }
    kernels_.transpose(rows, scores_.values + first * scores_.stride, scores_.stride);
  }
}

void QueryTile::ReadQueries(const QueryRows& rows) {
  const HeadsView query = problem_.query;
  float* arranged = const_cast<float*>(queries_.data);
  if (query.channel_stride && !scores_.queries_are_rows && rows.group == 1) {
    // They already lie as the product wants them, with one query in each SIMD lane.
    return kernels_.copy({Type::kFloat32,
                          Type::kFloat32,
                          first_query_,
                          arranged,
                          scores_.rows,
                          true,
                          ScoreFactor(problem_),
                          {},
                          query.head_dim,
                          query.channel_stride,
                          queries_.stride * sizeof(float)});
  }
  ScatteredRows ready;
  ready.count = scores_.rows;
  ready.head_dim = query.head_dim;
  ready.factor = ScoreFactor(problem_);
  ForEachRow(rows, [&](size_t row, size_t head, size_t index) {
    ready.rows[row] = reinterpret_cast<const float*>(query.At(rows.batch, head, index));
  });
  if (scores_.queries_are_rows || !IsInPlace(query) || !problem_.query_transform.is_identity()) {
    // The rows lie far apart, so they are all prefetched first and their cache misses overlap.
    PrefetchRows<false>(query, rows);
    float* to = scores_.queries_are_rows ? arranged : staged_;
    RowCopy copy{query.type, Type::kFloat32, nullptr, nullptr, query.head_dim, true, ready.factor};
    ForEachRow(rows, [&](size_t row, size_t, size_t index) {
      copy.from = ready.rows[row];
      copy.to = to + row * PaddedHeadDim(query.head_dim);
      if (query.channel_stride) {
        GatherChannels(query, copy.from, static_cast<float*>(copy.to));
        copy.from = copy.to;
      }
      problem_.query_transform.Copy(kernels_, copy, rows.batch, index);
      ready.rows[row] = static_cast<const float*>(copy.to);
    });
    ready.factor = 1;
  }
  if (!scores_.queries_are_rows) kernels_.transpose(ready, arranged, queries_.stride);
}

void QueryTile::Attend(Span part) {
  const size_t begin = std::max(part.begin, spans_[0].begin / kKeyTile * kKeyTile);
  const size_t end = std::min(part.end, spans_[scores_.rows - 1].end);
  AttendFrom({begin, end});
  // If all of a row's visible keys are masked, the keys after them get the same weight, so those
  // have to be visited too.
  if (problem_.visibility.adds_lowest && end < part.end && LowestMaximum() < -FLT_MAX / 2) {
    AttendFrom(part);
  }
  if (!has_sums_) {
    std::fill_n(sums_, scores_.rows * sum_stride_, 0.0f);
  } else if (float factors[kMaxQueryRows]; transposes_sums_ && results_ && FindFactors(factors)) {
    kernels_.scale_transposed(scores_, {sums_, scores_.stride, problem_.value.head_dim}, factors,
                              nullptr, results_, problem_.result.channel_stride / sizeof(float));
    is_finished_ = true;
  } else if (transposes_sums_) {
    kernels_.untranspose(scores_, sums_, problem_.value.head_dim, staged_, sum_stride_);
    sums_ = staged_;
  }
}

void QueryTile::Restart() {
  std::fill_n(running_.maxima, kMaxQueryRows, -FLT_MAX);
  std::fill_n(running_.sums, kMaxQueryRows, 0.0f);
  has_sums_ = is_finished_ = false;
}

void QueryTile::Step(Span tile, const Ranges& ranges) {
  scores_.keys = tile.end - tile.begin;
  if (layout_ == Layout::kFewKeys) {
    ScorePackedKeys();
  } else if (layout_ == Layout::kManyQueries && problem_.key.channel_stride) {
    // With the keys' channels first, this product has the form that P V usually has.
    const Scores queries{const_cast<float*>(queries_.data), scores_.rows, queries_.head_dim,
                         queries_.stride, false};
    kernels_.multiply_values_transposed(queries, Channels(problem_.key, keys_, tile), nullptr,
                                        scores_.values, {});
  } else {
    kernels_.score(scores_, queries_, Read(problem_.key, keys_, tile),
                   RangeAt(problem_.key, keys_, tile.begin + kKeysAhead));
  }
  if (problem_.softcap > 0) kernels_.softcap(scores_, problem_.softcap);
  if (ranges.bias.low != 0 || ranges.bias.high != 0) kernels_.mask(scores_, bias_, 0);
  if (!(ranges.keep.low > 0)) kernels_.mask(scores_, keep_, problem_.fill);
  if (ranges.mask.low != 0 || ranges.mask.high != 0) kernels_.mask(scores_, mask_, 0);
  if (spans_[scores_.rows - 1].begin > tile.begin || spans_[0].end < tile.end) ApplyWindows(tile);
  kernels_.softmax(scores_, running_);
  if (problem_.guard == Guard::kHiddenKeys && !(ranges.keep.low > 0)) {
    kernels_.mask(scores_, keep_, 0);
  }
  MultiplyValues(tile);
  has_sums_ = true;
}

void QueryTile::MultiplyValues(Span tile) {
  if (transposes_sums_ && problem_.value.channel_stride) return MultiplyChannels(tile);
  const FloatRows values = Read(problem_.value, values_, tile);
  const float* decays = has_sums_ ? running_.decays : nullptr;
  ahead_.values = RangeAt(problem_.value, values_, tile.begin + kKeysAhead);
  if (transposes_sums_)
    return kernels_.multiply_values_transposed(scores_, values, decays, sums_, ahead_);
  float factors[kMaxQueryRows];
  is_finished_ = results_ && tile.end == last_key_end_ && FindFactors(factors);
  Totals totals{sums_, sum_stride_, decays, nullptr, sums_, sum_stride_};
  if (is_finished_) {
    totals.factors = factors;
    totals.out = results_;
    totals.out_stride = problem_.result.position_stride / sizeof(float);
  }
  kernels_.multiply_values(scores_, values, totals, ahead_);
}

// With the values' channels first, this product has the form that Q K^T usually has.
void QueryTile::MultiplyChannels(Span tile) {
  const size_t head_dim = problem_.value.head_dim;
  const Scores products{has_sums_ ? staged_ : sums_, scores_.rows, head_dim, scores_.stride, false};
  kernels_.score(products, {scores_.values, scores_.stride, scores_.keys},
                 Channels(problem_.value, values_, tile), {});
  if (!has_sums_) return;
  kernels_.scale_transposed(scores_, {sums_, scores_.stride, head_dim}, running_.decays, staged_,
                            sums_, scores_.stride);
}

bool QueryTile::FindFactors(float* factors) const {
  for (size_t row = 0; row < scores_.rows; ++row) {
    if (!Row(row).is_ordinary()) return false;
    factors[row] = 1 / running_.sums[row];
  }
  return true;
}

void QueryTile::ApplyWindows(Span tile) {
  Windows windows{{}, {}, problem_.visibility.adds_lowest};
  for (size_t row = 0; row < scores_.rows; ++row) {
    windows.begin[row] = int32_t(std::clamp(spans_[row].begin, tile.begin, tile.end) - tile.begin);
    windows.end[row] = int32_t(std::clamp(spans_[row].end, tile.begin, tile.end) - tile.begin);
  }
  kernels_.apply_windows(scores_, windows);
}

FloatRows QueryTile::Read(const HeadsView& heads, const char* first, Span tile) {
  first += tile.begin * heads.position_stride;
  if (IsInPlace(heads)) {
    return {reinterpret_cast<const float*>(first), heads.position_stride / sizeof(float),
            heads.head_dim};
  }
  const size_t stride = PaddedHeadDim(heads.head_dim);
  if (heads.channel_stride) return ReadTransposed(heads, first, tile.end - tile.begin);
  kernels_.copy({heads.type,
                 Type::kFloat32,
                 first,
                 staged_,
                 heads.head_dim,
                 true,
                 1,
                 {},
                 tile.end - tile.begin,
                 heads.position_stride,
                 stride * sizeof(float)});
  return {staged_, stride, heads.head_dim};
}

FloatRows QueryTile::ReadTransposed(const HeadsView& heads, const char* first, size_t keys) {
  const size_t stride = PaddedHeadDim(heads.head_dim);
  for (size_t channel = 0; channel < heads.head_dim; channel += kMaxQueryRows) {
    ScatteredRows part{{}, std::min(kMaxQueryRows, heads.head_dim - channel), keys, 1};
    for (size_t i = 0; i < part.count; ++i) {
      part.rows[i] = reinterpret_cast<const float*>(first + (channel + i) * heads.channel_stride);
    }
    kernels_.transpose(part, staged_ + channel, stride);
  }
  return {staged_, stride, heads.head_dim};
}

}  // namespace glufuse
