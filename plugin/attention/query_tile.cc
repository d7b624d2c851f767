#include "attention/query_tile.h"

#include <cfloat>
#include <cmath>

namespace glufuse {
namespace {

// A tile whose masks stay below this is taken for hidden, and tested.
constexpr float kHidden = -1000;
// This far below the maximum, the kernels give a score no weight at all.
constexpr float kNoWeight = -90;
constexpr size_t kKeysAhead = 16;

bool IsInPlace(const Heads& heads) { return heads.type == Type::kFloat32; }

// Whether values of this depth fill the register tile that holds queries as rows.
bool FillsRegisters(const AttentionKernels& kernels, size_t depth) {
  return depth >= kernels.min_row_major_depth && depth % kernels.lanes == 0;
}

// Transposed sums waste the lanes that no query fills. Other sums waste those that no value fills,
// and in a narrow tile they wait for a load with each FMA. Both give the same bits.
bool PrefersTransposedSums(const AttentionKernels& kernels, size_t rows, size_t depth) {
  if (depth % kernels.lanes) return true;
  const size_t empty_lanes = RoundUp(rows, kernels.lanes) - rows;
  return !FillsRegisters(kernels, depth) && 4 * empty_lanes < rows;
}

// A cap divides the scores before its tanh.
float ScoreFactor(const Problem& problem) {
  return problem.softcap > 0 ? problem.scale / problem.softcap : problem.scale;
}

Span TileAt(size_t first, size_t end) { return {first, std::min(first + kKeyTile, end)}; }

void Locate(const Heads& mask, const QueryRows& rows, MaskRows& located) {
  if (!mask.data) return;
  ForEachRow(rows, [&](size_t row, size_t head, size_t query) {
    located.rows[row] = mask.At(rows.batch, head, query);
  });
  const size_t count = rows.rows.end - rows.rows.begin;
  std::fill(located.rows + count, std::end(located.rows), located.rows[count - 1]);
  located.is_boolean = mask.type == Type::kBool;
  located.is_uniform = mask.depth == 1;
}

const char* SharedHead(const Heads& shared, const Problem& problem, const QueryRows& rows) {
  return shared.At(rows.batch, rows.first_head / (problem.result.heads / shared.heads), 0);
}

template <bool ToWrite>
void Fetch(const Heads& heads, const QueryRows& rows) {
  const size_t bytes = heads.depth * SizeOf(heads.type);
  ForEachRow(rows, [&](size_t, size_t head, size_t query) {
    const char* row = heads.At(rows.batch, head, query);
    for (size_t byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(row + byte, ToWrite);
  });
}

RowsAhead Ahead(const Heads& heads, const char* first, size_t position) {
  return {reinterpret_cast<uintptr_t>(first) + position * heads.position_stride,
          heads.position_stride, heads.depth * SizeOf(heads.type)};
}

}  // namespace

size_t QueryTile::ScratchBytes(size_t rows, size_t depth, size_t value_depth) {
  const size_t a = PaddedDepth(depth), b = PaddedDepth(value_depth);
  return sizeof(float) *
         (RoundUp(rows, kAttentionStep) * (kKeyTile + a + b) + kKeyTile * std::max(a, b));
}

Layout QueryTile::LayoutFor(const AttentionKernels& kernels, const Problem& problem, size_t group) {
  const size_t rows = group * problem.result.positions, keys = problem.visibility.keys;
  if (rows <= kernels.most_few_rows) return Layout::kFewQueries;
  const Heads& query = problem.query;
  const bool are_rows = group == 1 && IsInPlace(query) && !problem.rotary.rotation.pairs &&
                        query.depth % kDepthStep == 0 && query.depth >= 2 * kPanelColumns &&
                        !problem.visibility.is_causal;
  // Transposing a query costs about as much as its products with this many keys.
  const size_t transposing = kernels.lanes * 3 / 8;
  const bool pays =
      keys <= kKeyTile && RoundUp(keys, kernels.lanes) <= keys + transposing && rows >= 2 * keys;
  // The packed keys take the scratch that other keys and values would be copied to.
  const bool has_room = IsInPlace(problem.key) && IsInPlace(problem.value) &&
                        FillsRegisters(kernels, problem.value.depth);
  return keys && are_rows && pays && has_room ? Layout::kFewKeys : Layout::kManyQueries;
}

QueryTile::QueryTile(const InstructionSet& set, const Problem& problem, const QueryRows& rows,
                     Layout layout, float* scratch, bool keeps_keys, bool has_all_keys)
    : kernels_(*set.attention),
      multiply_(set.floats->dense.multiply),
      problem_(problem),
      layout_(layout),
      first_query_(problem.query.At(rows.batch, rows.first_head, rows.rows.begin / rows.group)),
      keys_(SharedHead(problem.key, problem, rows)),
      values_(SharedHead(problem.value, problem, rows)),
      sum_stride_(PaddedDepth(problem.value.depth)),
      // To prove that a tile is hidden its keys must be read, which is all that a few queries cost.
      may_skip_(layout == Layout::kManyQueries &&
                (problem.bias.data || problem.keep.data || problem.mask.data)) {
  const bool is_few = layout == Layout::kFewQueries;
  const size_t count = rows.rows.end - rows.rows.begin, room = RoundUp(count, kAttentionStep);
  const size_t depth = PaddedDepth(problem.query.depth);
  transposes_sums_ = !is_few && PrefersTransposedSums(kernels_, count, problem.value.depth);
  // Long runs of keys, and then of values, are what the processor's own prefetcher follows best.
  const bool is_in_place = IsInPlace(problem.key) && IsInPlace(problem.value);
  step_ = is_few && is_in_place ? room / count * kKeyTile : kKeyTile;
  staged_ = scratch;
  scratch += kKeyTile * std::max(depth, sum_stride_);
  scores_ = {scratch, count, 0, is_few ? step_ : room, is_few};
  queries_ = {scratch + room * kKeyTile, is_few ? depth : room, problem.query.depth};
  sums_ = scratch + room * (kKeyTile + depth);
  FindSpans(rows);
  FetchAhead(rows);
  if (layout != Layout::kFewKeys) ReadQueries(rows);
  if (layout == Layout::kFewKeys && !keeps_keys) PackKeys();
  if (has_all_keys && !is_few && !transposes_sums_ && rows.group == 1 &&
      IsInPlace(problem.result)) {
    results_ =
        reinterpret_cast<float*>(problem.result.At(rows.batch, rows.first_head, rows.rows.begin));
  }
  Locate(problem.bias, rows, bias_);
  Locate(problem.keep, rows, keep_);
  Locate(problem.mask, rows, mask_);
  bias_.adds_fill = mask_.adds_fill = false;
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

void QueryTile::FetchAhead(const QueryRows& rows) {
  const Heads &query = problem_.query, &result = problem_.result;
  if (problem_.visibility.keys > kKeyTile) return Fetch<true>(result, rows);
  if (rows.group > 1) return;
  // With few keys, asking for all these lines at once takes as long as waiting for them.
  ahead_.results = Ahead(result, result.At(rows.batch, rows.first_head, 0), rows.rows.begin);
  ahead_.next_queries = Ahead(query, first_query_, scores_.rows);
}

// As panels of [depth][key].
void QueryTile::PackKeys() {
  const size_t keys = problem_.visibility.keys, depth = problem_.key.depth;
  for (size_t first = 0; first < keys; first += kPanelColumns) {
    ScatteredRows panel{{}, kPanelColumns, depth, ScoreFactor(problem_)};
    for (size_t i = 0; i < kPanelColumns; ++i) {
      const char* key = keys_ + std::min(first + i, keys - 1) * problem_.key.position_stride;
      panel.rows[i] = reinterpret_cast<const float*>(key);
    }
    kernels_.transpose(panel, staged_ + first * PaddedDepth(depth), kPanelColumns);
  }
}

void QueryTile::ScorePackedKeys() {
  float* sums = const_cast<float*>(queries_.data);
  Product product = {};
  product.panel.type = Type::kFloat32;
  product.depth = queries_.depth;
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
    product.panel.weights = staged_ + first * PaddedDepth(queries_.depth);
    product.next_read = reinterpret_cast<uintptr_t>(product.panel.weights);
    product.columns = rows.depth = std::min(kPanelColumns, scores_.keys - first);
    if (RoundUp(product.columns, kernels_.lanes) < kPanelColumns / 2) {
      // The matrix product would fill half a panel. This is the usual one, with the roles swapped.
      const FloatRows panel{static_cast<const float*>(product.panel.weights), kPanelColumns,
                            queries_.depth};
      kernels_.score({sums, product.columns, scores_.rows, kPanelColumns, false}, panel,
                     Read(problem_.query, first_query_, {0, scores_.rows}), {});
    } else {
      multiply_(product);
    }
    kernels_.transpose(rows, scores_.values + first * scores_.stride, scores_.stride);
  }
}

void QueryTile::ReadQueries(const QueryRows& rows) {
  const Heads query = problem_.query;
  float* arranged = const_cast<float*>(queries_.data);
  ScatteredRows ready;
  ready.count = scores_.rows;
  ready.depth = query.depth;
  ready.factor = ScoreFactor(problem_);
  ForEachRow(rows, [&](size_t row, size_t head, size_t index) {
    ready.rows[row] = reinterpret_cast<const float*>(query.At(rows.batch, head, index));
  });
  if (scores_.is_few || !IsInPlace(query) || problem_.rotary.rotation.pairs) {
    // The rows lie far apart. Asked for together, they arrive together.
    Fetch<false>(query, rows);
    float* to = scores_.is_few ? arranged : staged_;
    RowCopy copy{query.type, Type::kFloat32, nullptr, nullptr, query.depth, true, ready.factor};
    ForEachRow(rows, [&](size_t row, size_t, size_t index) {
      const size_t position = size_t(problem_.visibility.Position(rows.batch, index));
      copy.rotation = problem_.rotary.At(position, query.type);
      copy.from = ready.rows[row];
      copy.to = to + row * PaddedDepth(query.depth);
      kernels_.copy(copy);
      ready.rows[row] = static_cast<const float*>(copy.to);
    });
    ready.factor = 1;
  }
  if (!scores_.is_few) kernels_.transpose(ready, arranged, queries_.stride);
}

void QueryTile::Attend(Span part) {
  const size_t begin = std::max(part.begin, spans_[0].begin / kKeyTile * kKeyTile);
  const size_t end = std::min(part.end, spans_[scores_.rows - 1].end);
  AttendFrom({begin, end});
  // A row that is all masked weighs the keys after it as much as its own.
  if (problem_.visibility.adds_lowest && end < part.end && LeastMaximum() < -FLT_MAX / 2) {
    AttendFrom(part);
  }
  if (!has_sums_) {
    std::fill_n(sums_, scores_.rows * sum_stride_, 0.0f);
  } else if (transposes_sums_) {
    kernels_.untranspose(scores_, sums_, problem_.value.depth, staged_, sum_stride_);
    sums_ = staged_;
  }
}

// Only the scores of visible keys can prove that the hidden ones before them do not count.
void QueryTile::AttendFrom(Span keys) {
  size_t start = keys.begin;
  while (may_skip_ && start < keys.end &&
         HighestScore(RangesOf(TileAt(start, keys.end)), 0) < kHidden) {
    start += kKeyTile;
  }
  Restart();
  Sweep({start, keys.end});
  for (size_t first = keys.begin; first < start; first += kKeyTile) {
    const Span tile = TileAt(first, keys.end);
    if (IsNegligible(tile, RangesOf(tile))) continue;
    // In order, so that a row's bits do not depend on the rows that share its tile.
    Restart();
    return Sweep(keys);
  }
}

void QueryTile::Restart() {
  std::fill_n(running_.maxima, kMostQueryRows, -FLT_MAX);
  std::fill_n(running_.sums, kMostQueryRows, 0.0f);
  has_sums_ = is_finished_ = false;
}

void QueryTile::Sweep(Span keys) {
  last_key_end_ = keys.end;
  for (size_t first = keys.begin; first < keys.end; first += step_) {
    const Span tile{first, std::min(first + step_, keys.end)};
    const Ranges ranges = RangesOf(tile);
    if (may_skip_ && HighestScore(ranges, 0) < kHidden && IsNegligible(tile, ranges)) continue;
    Step(tile, ranges);
  }
}

void QueryTile::Step(Span tile, const Ranges& ranges) {
  scores_.keys = tile.end - tile.begin;
  if (layout_ == Layout::kFewKeys) {
    ScorePackedKeys();
  } else {
    kernels_.score(scores_, queries_, Read(problem_.key, keys_, tile),
                   Ahead(problem_.key, keys_, tile.begin + kKeysAhead));
  }
  if (problem_.softcap > 0) kernels_.cap(scores_, problem_.softcap);
  if (ranges.bias.low != 0 || ranges.bias.high != 0) kernels_.mask(scores_, bias_, 0);
  if (!(ranges.keep.low > 0)) kernels_.mask(scores_, keep_, problem_.fill);
  if (ranges.mask.low != 0 || ranges.mask.high != 0) kernels_.mask(scores_, mask_, 0);
  if (spans_[scores_.rows - 1].begin > tile.begin || spans_[0].end < tile.end) Confine(tile);
  kernels_.soften(scores_, running_);
  Weigh(tile);
  has_sums_ = true;
}

void QueryTile::Weigh(Span tile) {
  const FloatRows values = Read(problem_.value, values_, tile);
  const float* decays = has_sums_ ? running_.decays : nullptr;
  ahead_.values = Ahead(problem_.value, values_, tile.begin + kKeysAhead);
  if (transposes_sums_) return kernels_.weigh_transposed(scores_, values, decays, sums_, ahead_);
  float factors[kMostQueryRows];
  is_finished_ = results_ && tile.end == last_key_end_;
  for (size_t row = 0; is_finished_ && row < scores_.rows; ++row) {
    is_finished_ = Row(row).is_ordinary();
    factors[row] = 1 / running_.sums[row];
  }
  Totals totals{sums_, sum_stride_, decays, nullptr, sums_, sum_stride_};
  if (is_finished_) {
    totals.factors = factors;
    totals.out = results_;
    totals.out_stride = problem_.result.position_stride / sizeof(float);
  }
  kernels_.weigh(scores_, values, totals, ahead_);
}

void QueryTile::Confine(Span tile) {
  Windows windows{{}, {}, problem_.visibility.adds_lowest};
  for (size_t row = 0; row < scores_.rows; ++row) {
    windows.begin[row] = int32_t(std::clamp(spans_[row].begin, tile.begin, tile.end) - tile.begin);
    windows.end[row] = int32_t(std::clamp(spans_[row].end, tile.begin, tile.end) - tile.begin);
  }
  kernels_.confine(scores_, windows);
}

FloatRows QueryTile::Read(const Heads& heads, const char* first, Span tile) {
  first += tile.begin * heads.position_stride;
  if (IsInPlace(heads)) {
    return {reinterpret_cast<const float*>(first), heads.position_stride / sizeof(float),
            heads.depth};
  }
  const size_t stride = PaddedDepth(heads.depth);
  kernels_.copy({heads.type,
                 Type::kFloat32,
                 first,
                 staged_,
                 heads.depth,
                 true,
                 1,
                 {},
                 tile.end - tile.begin,
                 heads.position_stride,
                 stride * sizeof(float)});
  return {staged_, stride, heads.depth};
}

// Also moves the masks to this tile.
QueryTile::Ranges QueryTile::RangesOf(Span tile) {
  const auto range = [&](const Heads& mask, MaskRows& rows, float neutral) -> Range {
    if (!mask.data) return {neutral, neutral};
    rows.first_key = tile.begin;
    if (!may_skip_) return {-INFINITY, INFINITY};
    return kernels_.range(rows, scores_.rows, tile.end - tile.begin);
  };
  return {range(problem_.bias, bias_, 0), range(problem_.keep, keep_, 1),
          range(problem_.mask, mask_, 0)};
}

// The same additions as a score's own, since rounding keeps their order.
float QueryTile::HighestScore(const Ranges& ranges, float unmasked) const {
  float highest = ranges.keep.high > 0 ? unmasked + ranges.bias.high : -INFINITY;
  if (ranges.keep.low == 0 && highest < problem_.fill) highest = problem_.fill;
  return highest + ranges.mask.high;
}

// Whether no key of the tile would get any weight. A mask such as -10,000 does not prove that by
// itself, and even a weight of zero would pass on a NaN.
bool QueryTile::IsNegligible(Span tile, const Ranges& ranges) {
  const auto largest = [&](const Heads& heads, const char* first) {
    return kernels_.largest(heads.type, first + tile.begin * heads.position_stride,
                            heads.position_stride, tile.end - tile.begin, heads.depth);
  };
  if (!largest_query_) {
    largest_query_ =
        kernels_.largest(Type::kFloat32, queries_.data, queries_.stride * sizeof(float),
                         queries_.depth, scores_.rows);
  }
  // Twice the exact bound leaves room for rounding.
  float bound = 2 * float(queries_.depth) * *largest_query_ * largest(problem_.key, keys_);
  if (!std::isfinite(bound)) return false;
  if (problem_.softcap > 0) bound = problem_.softcap;
  return HighestScore(ranges, bound) - LeastMaximum() < kNoWeight &&
         std::isfinite(largest(problem_.value, values_));
}

float QueryTile::LeastMaximum() const {
  return *std::min_element(running_.maxima, running_.maxima + scores_.rows);
}

}  // namespace glufuse
