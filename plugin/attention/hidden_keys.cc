// A query tile's walk along the keys, which skips those that provably get no weight.
#include <cmath>

#include "attention/query_tile.h"

namespace glufuse {
namespace {

// A tile of keys whose masks stay below this is probably hidden, so it is worth testing whether it
// can be skipped.
constexpr float kHidden = -1000;
// A score that is this far below the maximum gets a softmax weight of exactly zero.
constexpr float kNoWeight = -90;

Span TileAt(size_t first, size_t end) { return {first, std::min(first + kKeyTile, end)}; }

}  // namespace

// Starts at the first tile that is not hidden, because only the scores of visible keys can prove
// that the hidden ones before them get no weight.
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
    // A hidden tile counts after all. Start again and take the keys in order, so that a row's bits
    // do not depend on the other rows of its tile.
    Restart();
    return Sweep(keys);
  }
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

// Returns the range of each mask on this tile, and moves the masks to it.
QueryTile::Ranges QueryTile::RangesOf(Span tile) {
  const auto range = [&](const HeadsView& mask, MaskRows& rows, float neutral) -> Range {
    if (!mask.data) return {neutral, neutral};
    rows.first_key = tile.begin;
    if (!may_skip_) return {-INFINITY, INFINITY};
    return kernels_.range(rows, scores_.rows, tile.end - tile.begin);
  };
  return {range(problem_.bias, bias_, 0), range(problem_.keep, keep_, 1),
          range(problem_.mask, mask_, 0)};
}

// An upper bound on the masked scores. It makes the same additions as a score does, and rounding
// preserves order, so the bound is safe.
float QueryTile::HighestScore(const Ranges& ranges, float unmasked) const {
  float highest = ranges.keep.high > 0 ? unmasked + ranges.bias.high : -INFINITY;
  if (ranges.keep.low == 0 && highest < problem_.fill) highest = problem_.fill;
  return highest + ranges.mask.high;
}

// Whether no key of the tile would get any weight. A mask such as -10,000 does not prove that by
// itself, and even a weight of zero would pass on a NaN.
bool QueryTile::IsNegligible(Span tile, const Ranges& ranges) {
  const auto largest = [&](const HeadsView& heads, const char* first) {
    return kernels_.largest(heads.type, first + tile.begin * heads.position_stride,
                            heads.position_stride, tile.end - tile.begin, heads.head_dim);
  };
  if (!largest_query_) {
    largest_query_ =
        kernels_.largest(Type::kFloat32, queries_.data, queries_.stride * sizeof(float),
                         queries_.head_dim, scores_.rows);
  }
  // Twice the exact bound leaves room for rounding.
  float bound = 2 * float(queries_.head_dim) * *largest_query_ * largest(problem_.key, keys_);
  if (!std::isfinite(bound)) return false;
  if (problem_.softcap > 0) bound = problem_.softcap;
  return HighestScore(ranges, bound) - LowestMaximum() < kNoWeight &&
         std::isfinite(largest(problem_.value, values_));
}

float QueryTile::LowestMaximum() const {
  return *std::min_element(running_.maxima, running_.maxima + scores_.rows);
}

}  // namespace glufuse
