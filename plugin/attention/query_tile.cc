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

Span TileAt(size_t first, size_t end) { return {first, std::min(first + kKeyTile, end)}; }

// Calls body(row, head, query) on each row, with no division.
template <class Body>
void ForEachRow(const QueryRows& rows, Body body) {
  size_t query = rows.rows.begin / rows.group, head = rows.rows.begin % rows.group;
  for (size_t row = 0; row < rows.rows.end - rows.rows.begin; ++row) {
    body(row, rows.first_head + head, query);
    if (++head == rows.group) head = 0, ++query;
  }
}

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
void Fetch(const Heads& heads, size_t batch, size_t head, size_t position) {
  const char* row = heads.At(batch, head, position);
  for (size_t byte = 0, end = heads.depth * SizeOf(heads.type); byte < end; byte += kCacheLine) {
    __builtin_prefetch(row + byte, ToWrite);
  }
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

QueryTile::QueryTile(const AttentionKernels& kernels, const Problem& problem, const QueryRows& rows,
                     bool is_few, float* scratch)
    : kernels_(kernels),
      problem_(problem),
      keys_(SharedHead(problem.key, problem, rows)),
      values_(SharedHead(problem.value, problem, rows)),
      sum_stride_(PaddedDepth(problem.value.depth)),
      // To prove that a tile is hidden its keys must be read, which is all that a few queries cost.
      may_skip_(!is_few && (problem.bias.data || problem.keep.data || problem.mask.data)) {
  const size_t count = rows.rows.end - rows.rows.begin, room = RoundUp(count, kAttentionStep);
  const size_t depth = PaddedDepth(problem.query.depth);
  reads_keys_in_place_ = IsInPlace(problem.key, is_few);
  reads_values_in_place_ = IsInPlace(problem.value, true);
  // Long runs of keys, and then of values, are what the processor's own prefetcher follows best.
  const bool is_in_place = reads_keys_in_place_ && reads_values_in_place_;
  step_ = is_few && is_in_place ? room / count * kKeyTile : kKeyTile;
  scores_ = {scratch, count, 0, is_few ? step_ : room, is_few};
  queries_ = {scratch + room * kKeyTile, is_few ? depth : room, problem.query.depth};
  sums_ = scratch + room * (kKeyTile + depth);
  staged_ = sums_ + room * sum_stride_;
  ReadQueries(rows);
  Locate(problem.bias, rows, bias_);
  Locate(problem.keep, rows, keep_);
  Locate(problem.mask, rows, mask_);
}

void QueryTile::ReadQueries(const QueryRows& rows) {
  const Heads& query = problem_.query;
  const size_t depth = PaddedDepth(query.depth);
  float* arranged = const_cast<float*>(queries_.data);
  float* to = scores_.is_few ? arranged : staged_;
  RowCopy copy{query.type, Type::kFloat32, nullptr, nullptr, query.depth, true, problem_.scale};
  if (problem_.softcap > 0) copy.factor /= problem_.softcap;
  const bool is_staged =
      scores_.is_few || query.type != Type::kFloat32 || problem_.rotary.rotation.pairs;
  // With few keys, asking for the results' lines takes as long as waiting for them.
  const bool is_long = problem_.visibility.keys > kKeyTile;
  ScatteredRows ready;
  ready.count = scores_.rows;
  ready.depth = query.depth;
  ready.factor = is_staged ? 1 : copy.factor;
  // The rows lie far apart. Asked for together, they arrive together.
  if (is_staged) {
    ForEachRow(rows, [&](size_t, size_t head, size_t index) {
      Fetch<false>(query, rows.batch, head, index);
    });
  }
  ForEachRow(rows, [&](size_t row, size_t head, size_t index) {
    if (is_long) Fetch<true>(problem_.result, rows.batch, head, index);
    copy.from = query.At(rows.batch, head, index);
    copy.to = to + row * depth;
    if (row == 0 || head == rows.first_head) {
      const size_t position = size_t(problem_.visibility.Position(rows.batch, index));
      copy.rotation = problem_.rotary.At(position, query.type);
      spans_[row] = problem_.visibility.Of(rows.batch, index);
    } else {
      spans_[row] = spans_[row - 1];
    }
    if (is_staged) kernels_.copy(copy);
    ready.rows[row] = static_cast<const float*>(is_staged ? copy.to : copy.from);
  });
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
  if (!has_sums_) std::fill_n(sums_, scores_.rows * sum_stride_, 0.0f);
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
  has_sums_ = false;
}

void QueryTile::Sweep(Span keys) {
  for (size_t first = keys.begin; first < keys.end; first += step_) {
    const Span tile{first, std::min(first + step_, keys.end)};
    const Ranges ranges = RangesOf(tile);
    if (may_skip_ && HighestScore(ranges, 0) < kHidden && IsNegligible(tile, ranges)) continue;
    Step(tile, ranges);
  }
}

void QueryTile::Step(Span tile, const Ranges& ranges) {
  scores_.keys = tile.end - tile.begin;
  kernels_.score(scores_, queries_, Read(problem_.key, keys_, tile, reads_keys_in_place_),
                 Ahead(problem_.key, keys_, tile.begin + kKeysAhead));
  if (problem_.softcap > 0) kernels_.cap(scores_, problem_.softcap);
  if (ranges.bias.low != 0 || ranges.bias.high != 0) kernels_.mask(scores_, bias_, 0);
  if (!(ranges.keep.low > 0)) kernels_.mask(scores_, keep_, problem_.fill);
  if (ranges.mask.low != 0 || ranges.mask.high != 0) kernels_.mask(scores_, mask_, 0);
  if (spans_[scores_.rows - 1].begin > tile.begin || spans_[0].end < tile.end) Confine(tile);
  kernels_.soften(scores_, running_);
  kernels_.weigh(scores_, Read(problem_.value, values_, tile, reads_values_in_place_),
                 has_sums_ ? running_.decays : nullptr, sums_, sum_stride_,
                 Ahead(problem_.value, values_, tile.begin + kKeysAhead),
                 reads_values_in_place_ ? staged_ : nullptr);
  has_sums_ = true;
}

void QueryTile::Confine(Span tile) {
  Windows windows{{}, {}, problem_.visibility.adds_lowest};
  for (size_t row = 0; row < scores_.rows; ++row) {
    windows.begin[row] = int32_t(std::clamp(spans_[row].begin, tile.begin, tile.end) - tile.begin);
    windows.end[row] = int32_t(std::clamp(spans_[row].end, tile.begin, tile.end) - tile.begin);
  }
  kernels_.confine(scores_, windows);
}

bool QueryTile::IsInPlace(const Heads& heads, bool needs_padding) const {
  return heads.type == Type::kFloat32 && (!needs_padding || heads.depth % kernels_.lanes == 0);
}

FloatRows QueryTile::Read(const Heads& heads, const char* first, Span tile, bool is_in_place) {
  first += tile.begin * heads.position_stride;
  if (is_in_place) {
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
