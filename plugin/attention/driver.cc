#include "attention/driver.h"

#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

#include "attention/query_tile.h"
#include "host/workers.h"

namespace glufuse {
namespace {

// The keys are divided until there are items for this many workers. Each part starts reading with a
// cold cache, so none is shorter than kMinPartKeys.
constexpr size_t kWantedItems = 64, kMinPartKeys = 4 * kKeyTile;
// About this many multiply-adds cost as much as one element of an activation.
constexpr size_t kProductsPerElement = 16;

void FillAll(Context& context, const AttentionKernels& kernels, const Cache (&caches)[2]) {
  // Each item is a range of positions of one head, in both caches.
  const size_t heads = std::max(caches[0].present.batches * caches[0].present.heads,
                                caches[1].present.batches * caches[1].present.heads);
  const size_t positions = std::max(caches[0].present.positions, caches[1].present.positions);
  const size_t cost = caches[0].Cost() + caches[1].Cost();
  if (heads == 0 || cost == 0) return;
  const size_t ranges = CeilDiv(positions, kMinPartKeys), items = heads * ranges;
  const size_t grain = Grain(items, CeilDiv(cost, ranges), 1);
  ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
    for (size_t item = begin; item < end; ++item) {
      const size_t head = item / ranges, first = item % ranges * kMinPartKeys;
      for (const Cache& cache : caches) {
        const HeadsView& present = cache.present;
        if (head >= present.batches * present.heads || first >= present.positions) continue;
        cache.Fill(kernels, head / present.heads, head % present.heads,
                   {first, std::min(first + kMinPartKeys, present.positions)});
      }
    }
  });
}

void ClearSkippedQueries(Context& context, const AttentionProblem& problem) {
  const HeadsView& result = problem.result;
  const size_t head_bytes = result.head_dim * SizeOf(result.type);
  const size_t heads_at_once = result.head_stride == head_bytes ? result.heads : 1;
  const size_t rows = result.batches * result.positions;
  const size_t grain =
      Grain(rows, CeilDiv(result.heads * result.head_dim, kAdditionsPerElement), 1);
  ForEachRange(context, rows, grain, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) {
      const size_t batch = row / result.positions, query = row % result.positions;
      const Span computed = problem.visibility.Queries(batch);
      if (query >= computed.begin && query < computed.end) continue;
      for (size_t head = 0; head < result.heads; head += heads_at_once) {
        std::memset(result.At(batch, head, query), 0, heads_at_once * head_bytes);
      }
    }
  });
}

// Divides the work into items. A unit is the query heads of one batch entry that share their keys
// and values. An item is one tile of a unit's rows, on one part of its keys.
class TaskSplit {
 public:
  TaskSplit(const InstructionSet& set, const AttentionProblem& problem, size_t tile_rows)
      : set_(set), kernels_(AttentionKernelsFor(set)), problem_(problem), tile_rows_(tile_rows) {
    const HeadsView& result = problem.result;
    group_ = std::gcd(result.heads / problem.key.heads, result.heads / problem.value.heads);
    units_ = result.batches * result.heads / group_;
    rows_ = group_ * result.positions;
    layout_ = LayoutFor(kernels_, problem, group_);
    tiles_ = CeilDiv(rows_, tile_rows);
    const Visibility& visibility = problem.visibility;
    seen_ = std::min(visibility.keys,
                     std::min(visibility.window, visibility.keys) + visibility.queries);
    // The number of parts does not depend on the plan, so that every plan gives the same bits.
    parts_ = std::min({kMaxPartials / (units_ * rows_), CeilDiv(kWantedItems, units_),
                       CeilDiv(seen_, kMinPartKeys)});
    if (parts_ == 0 || (visibility.adds_lowest && result.positions > 1) || visibility.kept)
      parts_ = 1;
  }

  size_t items() const { return units_ * tiles_ * parts_; }
  size_t WorkerBytes() const {
    return QueryTile::ScratchBytes(std::min(rows_, tile_rows_), problem_.query.head_dim,
                                   problem_.value.head_dim);
  }
  size_t SharedBytes() const {
    return parts_ > 1 ? units_ * rows_ * parts_ * PartialFloats() * sizeof(float) : 0;
  }

  // Reading a key from a cold cache costs as much as multiplying it by two vectors of queries, and
  // reading a query as much as multiplying it by a few keys. The cost includes both.
  size_t ItemCost() const {
    const size_t rows = std::max(std::min(rows_, tile_rows_), kAttentionStep);
    const size_t head_dim =
        PaddedHeadDim(problem_.query.head_dim) + PaddedHeadDim(problem_.value.head_dim);
    const size_t key_cost = std::max(rows, 2 * kAttentionStep) * (seen_ / parts_);
    return (key_cost + rows * kAttentionStep) * head_dim / kProductsPerElement;
  }

  // Whether each position of the caches is read by only one item, which can then write it just
  // before reading it.
  bool CanFill(const Cache (&caches)[2]) const {
    for (const Cache& cache : caches) {
      const HeadsView& present = cache.present;
      const bool is_shared = present.batches != problem_.result.batches ||
                             present.heads * group_ != problem_.result.heads ||
                             present.positions < problem_.visibility.keys;
      if (is_shared) return false;
    }
    return tiles_ == 1;
  }

  // `last_unit` is one more than the unit that last ran in this scratch, or 0.
  void Run(size_t item, size_t& last_unit, const Cache (*caches)[2], float* scratch,
           float* partials) {
    // Under a causal mask the last tiles take longest, so they start first.
    const size_t part = item % parts_, order = item / parts_ % tiles_;
    const size_t tile = problem_.visibility.is_causal ? tiles_ - 1 - order : order;
    const size_t unit = item / parts_ / tiles_;
    const Span computed = problem_.visibility.Queries(RowsOf(unit, {}).batch);
    const size_t first = computed.begin * group_ + tile * tile_rows_, end = computed.end * group_;
    if (first >= end) return;
    const QueryRows rows = RowsOf(unit, {first, std::min(end, first + tile_rows_)});
    const Span keys = PartOf(rows.batch, part);
    for (size_t i = 0; caches && i < 2; ++i) {
      const Cache& cache = (*caches)[i];
      cache.Fill(kernels_, rows.batch, rows.first_head / group_,
                 {keys.begin, part + 1 < parts_ ? keys.end : cache.present.positions});
    }
    QueryTile queries(set_, problem_, rows, layout_, scratch, last_unit == unit + 1, parts_ == 1);
    if (layout_ == Layout::kFewKeys) last_unit = unit + 1;
    queries.Attend(keys);
    if (queries.is_finished()) return;
    if (parts_ == 1) {
      return Finish(rows, queries.Row(0).values, PaddedHeadDim(problem_.value.head_dim),
                    [&](size_t row) { return queries.Row(row); });
    }
    for (size_t row = rows.rows.begin; row < rows.rows.end; ++row) {
      const Partial partial = queries.Row(row - rows.rows.begin);
      float* saved = partials + ((unit * rows_ + row) * parts_ + part) * PartialFloats();
      saved[0] = partial.maximum;
      saved[1] = partial.sum;
      std::copy_n(partial.values, problem_.value.head_dim, saved + 2);
    }
    // The item that finishes last merges its unit, in an order that does not depend on which it is.
    if (++finished_[unit] == tiles_ * parts_) Merge(unit, partials);
  }

 private:
  void Merge(size_t unit, float* partials) const {
    for (size_t row = 0; row < rows_; ++row) {
      const Partial total = Merged(partials + (unit * rows_ + row) * parts_ * PartialFloats());
      Finish(RowsOf(unit, {row, row + 1}), total.values, 0, [&](size_t) { return total; });
    }
  }

  size_t PartialFloats() const { return 2 + problem_.value.head_dim; }

  QueryRows RowsOf(size_t unit, Span rows) const {
    const size_t head = unit * group_, heads = problem_.result.heads;
    return {head / heads, head % heads, group_, rows};
  }

  // Returns an equal share of the keys that any query sees. The first part also takes the keys
  // before those.
  Span PartOf(size_t batch, size_t part) const {
    const Visibility& visibility = problem_.visibility;
    const size_t length = visibility.Length(batch);
    const size_t first = visibility.Of(batch, 0).begin / kKeyTile;
    const size_t tiles = CeilDiv(length, kKeyTile) - first;
    const auto start = [&](size_t n) {
      return n ? std::min(length, (first + tiles * n / parts_) * kKeyTile) : 0;
    };
    return {start(part), start(part + 1)};
  }

  Partial Merged(float* parts) const {
    Partial total{parts + 2, -FLT_MAX, 0};
    for (size_t part = 0; part < parts_; ++part) {
      total.maximum = std::max(total.maximum, parts[part * PartialFloats()]);
    }
    for (size_t part = 0; part < parts_; ++part) {
      const float* saved = parts + part * PartialFloats();
      const float weight = std::exp(saved[0] - total.maximum);
      total.sum += weight * saved[1];
      for (size_t i = 0; i < problem_.value.head_dim; ++i) {
        total.values[i] = weight * saved[2 + i] + (part ? total.values[i] : 0);
      }
    }
    return total;
  }

  // Whether the mask alone hides every key that the query sees, whatever the scores are.
  bool IsMaskedOut(size_t batch, size_t head, size_t query) const {
    const Span keys = problem_.visibility.Of(batch, query);
    const auto highest = [&](const HeadsView& mask) {
      MaskRows entries;
      entries.rows[0] = mask.At(batch, head, query);
      entries.is_boolean = mask.type == Type::kBool;
      entries.is_uniform = mask.head_dim == 1;
      entries.first_key = keys.begin;
      return kernels_.range(entries, 1, keys.end - keys.begin).high;
    };
    if (keys.begin == keys.end) return true;
    if (problem_.keep.data && highest(problem_.keep) == 0) return true;
    return problem_.guard == Guard::kHiddenRows && problem_.mask.data &&
           highest(problem_.mask) <= -FLT_MAX;
  }

  bool GivesZeros(size_t batch, size_t head, size_t query, const Partial& partial) const {
    if (problem_.visibility.keys == 0) return true;
    if (problem_.guard == Guard::kNanRows) return !(partial.sum > 0);
    if (problem_.guard == Guard::kNone) return false;
    // GroupQueryAttention has no masks, so its scores decide. A NaN is passed on.
    if (!problem_.keep.data && !problem_.mask.data) {
      if (problem_.bias.data && !problem_.bias_hides_rows) return partial.sum == 0;
      return partial.maximum == -FLT_MAX && !std::isnan(partial.sum);
    }
    return IsMaskedOut(batch, head, query);
  }

  // Normalizes and stores the rows. partial_of(row) returns a row's result, and the rows' values
  // lie `stride` apart from `values` on.
  template <class PartialOf>
  void Finish(const QueryRows& rows, const float* values, size_t stride,
              PartialOf partial_of) const {
    const HeadsView result = problem_.result;
    ResultRows out;
    out.type = result.type;
    out.count = rows.rows.end - rows.rows.begin;
    ForEachRow(rows, [&](size_t row, size_t head, size_t query) {
      const Partial partial = partial_of(row);
      out.rows[row] = result.At(rows.batch, head, query);
      const float sink = problem_.sinks ? std::exp(problem_.sinks[head] - partial.maximum) : 0;
      out.factors[row] = 1 / (partial.sum + sink);
      if (partial.is_ordinary() || !GivesZeros(rows.batch, head, query, partial)) return;
      out.factors[row] = 0;
      // A factor of zero still passes on a value that is not finite, as the formula does. Only a
      // NaN that comes from the softmax is replaced.
      if (std::isnan(partial.sum)) std::fill_n(partial.values, result.head_dim, 0.0f);
    });
    if (!result.channel_stride) return kernels_.store({values, stride, result.head_dim}, out);
    for (size_t i = 0; i < result.head_dim; ++i) {
      for (size_t row = 0; row < out.count; ++row) {
        *static_cast<float*>(Offset(out.rows[row], i * result.channel_stride)) =
            values[row * stride + i] * out.factors[row];
      }
    }
  }

  const InstructionSet& set_;
  const AttentionKernels& kernels_;
  const AttentionProblem& problem_;
  Layout layout_;
  size_t tile_rows_, group_, units_, rows_, tiles_, parts_;
  size_t seen_;  // The maximum number of keys that a unit's queries see.
  // How many items of each unit have run. Only fewer units than this are divided into parts.
  std::atomic<size_t> finished_[kWantedItems] = {};
};

}  // namespace

AttentionDriver::AttentionDriver(const Attributes& attributes, const InstructionSet& set)
    : set_(set),
      plan_(attributes),
      shared_bytes_(size_t(attributes.Int("shared_workspace_bytes", 0, int64_t{1} << 46))) {
  attributes.Int("tile", kAttentionStep, kMaxTile);
}

void AttentionDriver::RequireSharedBytes(size_t bytes) const {
  if (bytes > shared_bytes_)
    Fail("these heads need a shared_workspace_bytes of " + std::to_string(bytes));
}

void AttentionDriver::Run(Context& context, const AttentionProblem& problem,
                          const Cache (*caches)[2]) const {
  const HeadsView& result = problem.result;
  if (!result.batches || !result.heads || !result.positions || !result.head_dim) {
    if (caches) FillAll(context, AttentionKernelsFor(set_), *caches);
    return;
  }
  const size_t rows = std::min(plan_.tile / kAttentionStep * kAttentionStep, kMaxQueryRows);
  TaskSplit split(set_, problem, rows);
  plan_.RequireWorkspace(split.WorkerBytes());
  RequireSharedBytes(split.SharedBytes());
  if (caches && !split.CanFill(*caches)) {
    FillAll(context, AttentionKernelsFor(set_), *caches);
    caches = nullptr;
  }
  if (problem.visibility.kept) ClearSkippedQueries(context, problem);
  Scratch shared(context, split.SharedBytes());
  float* partials = shared.floats();
  WorkerScratch workers(context, split.WorkerBytes());
  const size_t items = split.items();
  ForEachRange(context, items, Grain(items, split.ItemCost(), 1), [&](size_t begin, size_t end) {
    workers.WithLabel([&](float* scratch, size_t& last_unit) {
      for (size_t item = begin; item < end; ++item) {
        split.Run(item, last_unit, caches, scratch, partials);
      }
    });
  });
}

}  // namespace glufuse
