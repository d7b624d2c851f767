#include "attention/driver.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "attention/query_tile.h"
#include "host/workers.h"

namespace glufuse {
namespace {

// Few queries leave threads idle, so their keys are divided into parts, with this many results
// in all. passes/glufuse/tiling/attention.py has the same number.
constexpr size_t kMostPartials = 512;
// Each part starts its reads cold, so there are no more than would keep the memory busy.
constexpr size_t kWantedItems = 16, kLeastPartKeys = 4 * kKeyTile;
// A product of rows and keys costs about one element of an activation for each 16 of these.
constexpr size_t kProductsPerElement = 16;

void FillAll(Context& context, const AttentionKernels& kernels, const Cache (&caches)[2]) {
  // Each item is a piece of one head, of both caches.
  const size_t heads = std::max(caches[0].present.batches * caches[0].present.heads,
                                caches[1].present.batches * caches[1].present.heads);
  const size_t positions = std::max(caches[0].present.positions, caches[1].present.positions);
  const size_t cost = caches[0].Cost() + caches[1].Cost();
  if (heads == 0 || cost == 0) return;
  const size_t pieces = CeilDiv(positions, kLeastPartKeys), items = heads * pieces;
  const size_t grain = Grain(items, CeilDiv(cost, pieces), 1);
  ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
    for (size_t item = begin; item < end; ++item) {
      const size_t head = item / pieces, first = item % pieces * kLeastPartKeys;
      for (const Cache& cache : caches) {
        const Heads& present = cache.present;
        if (head >= present.batches * present.heads || first >= present.positions) continue;
        cache.Fill(kernels, head / present.heads, head % present.heads,
                   {first, std::min(first + kLeastPartKeys, present.positions)});
      }
    }
  });
}

// A unit is the query heads of one batch entry that share their keys and values. An item is one
// tile of a unit's rows, on one part of its keys.
class Division {
 public:
  Division(const AttentionKernels& kernels, const Problem& problem, size_t tile_rows)
      : kernels_(kernels), problem_(problem), tile_rows_(tile_rows) {
    const Heads& result = problem.result;
    group_ = std::gcd(result.heads / problem.key.heads, result.heads / problem.value.heads);
    units_ = result.batches * result.heads / group_;
    rows_ = group_ * result.positions;
    tiles_ = CeilDiv(rows_, tile_rows);
    const Visibility& visibility = problem.visibility;
    seen_ = std::min(visibility.keys,
                     std::min(visibility.window, visibility.keys) + visibility.queries);
    // No plan has a say in this, so all give the same bits.
    parts_ = std::min({kMostPartials / (units_ * rows_), CeilDiv(kWantedItems, units_),
                       CeilDiv(seen_, kLeastPartKeys)});
    if (parts_ == 0 || (visibility.adds_lowest && result.positions > 1)) parts_ = 1;
  }

  size_t items() const { return units_ * tiles_ * parts_; }
  size_t WorkerBytes() const {
    return QueryTile::ScratchBytes(std::min(rows_, tile_rows_), problem_.query.depth,
                                   problem_.value.depth);
  }
  size_t SharedBytes() const {
    return parts_ > 1 ? units_ * rows_ * parts_ * PartialFloats() * sizeof(float) : 0;
  }

  // Reading a key costs as much as a vector of queries does, and a query as much as some keys.
  size_t ItemCost() const {
    const size_t rows = std::max(std::min(rows_, tile_rows_), kAttentionStep);
    const size_t depth = PaddedDepth(problem_.query.depth) + PaddedDepth(problem_.value.depth);
    return rows * (seen_ / parts_ + kAttentionStep) * depth / kProductsPerElement;
  }

  // Whether one item alone reads each position, and so can write it just before.
  bool CanFill(const Cache (&caches)[2]) const {
    for (const Cache& cache : caches) {
      const Heads& present = cache.present;
      const bool is_shared = present.batches != problem_.result.batches ||
                             present.heads * group_ != problem_.result.heads ||
                             present.positions < problem_.visibility.keys;
      if (is_shared) return false;
    }
    return tiles_ == 1;
  }

  void Run(size_t item, const Cache (*caches)[2], float* scratch, float* partials) const {
    // Under a causal mask the last tiles take longest, so they start first.
    const size_t part = item % parts_, tile = tiles_ - 1 - item / parts_ % tiles_;
    const size_t unit = item / parts_ / tiles_;
    const QueryRows rows =
        RowsOf(unit, {tile * tile_rows_, std::min(rows_, (tile + 1) * tile_rows_)});
    const Span keys = PartOf(rows.batch, part);
    for (size_t i = 0; caches && i < 2; ++i) {
      const Cache& cache = (*caches)[i];
      cache.Fill(kernels_, rows.batch, rows.first_head / group_,
                 {keys.begin, part + 1 < parts_ ? keys.end : cache.present.positions});
    }
    QueryTile queries(kernels_, problem_, rows, rows_ <= kernels_.most_few_rows, scratch);
    queries.Attend(keys);
    for (size_t row = rows.rows.begin; row < rows.rows.end; ++row) {
      const Partial partial = queries.Row(row - rows.rows.begin);
      if (parts_ == 1) {
        Finish(rows, row, partial);
        continue;
      }
      float* saved = partials + ((unit * rows_ + row) * parts_ + part) * PartialFloats();
      saved[0] = partial.maximum;
      saved[1] = partial.sum;
      std::copy_n(partial.values, problem_.value.depth, saved + 2);
    }
  }

  void Merge(float* partials) const {
    for (size_t unit = 0; unit < units_ && parts_ > 1; ++unit) {
      const QueryRows rows = RowsOf(unit, {0, rows_});
      for (size_t row = 0; row < rows_; ++row) {
        Finish(rows, row, Merged(partials + (unit * rows_ + row) * parts_ * PartialFloats()));
      }
    }
  }

 private:
  size_t PartialFloats() const { return 2 + problem_.value.depth; }

  QueryRows RowsOf(size_t unit, Span rows) const {
    const size_t head = unit * group_, heads = problem_.result.heads;
    return {head / heads, head % heads, group_, rows};
  }

  // Equal shares of the keys that any query sees. The first also takes those before them.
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
      for (size_t i = 0; i < problem_.value.depth; ++i) {
        total.values[i] = weight * saved[2 + i] + (part ? total.values[i] : 0);
      }
    }
    return total;
  }

  bool GivesZeros(const Partial& partial) const {
    if (problem_.visibility.keys == 0) return true;
    if (problem_.guard == Guard::kNanRows) return !(partial.sum > 0);
    return problem_.guard == Guard::kHiddenRows && partial.maximum == -FLT_MAX &&
           !std::isnan(partial.sum);
  }

  void Finish(const QueryRows& rows, size_t row, const Partial& partial) const {
    const Heads& result = problem_.result;
    const bool gives_zeros = GivesZeros(partial);
    // Weights of zero still pass on a value that is not finite, but a NaN weight is replaced.
    if (gives_zeros && std::isnan(partial.sum)) std::fill_n(partial.values, result.depth, 0.0f);
    const float factor = gives_zeros ? 0 : 1 / partial.sum;
    void* to = result.At(rows.batch, rows.first_head + row % group_, row / group_);
    kernels_.copy({Type::kFloat32, result.type, partial.values, to, result.depth, false, factor});
  }

  const AttentionKernels& kernels_;
  const Problem& problem_;
  size_t tile_rows_, group_, units_, rows_, tiles_, parts_;
  size_t seen_;  // the most keys that a unit's queries see
};

}  // namespace

AttentionDriver::AttentionDriver(const Attributes& attributes, const InstructionSet& set)
    : kernels_(*set.attention),
      plan_(attributes),
      shared_bytes_(size_t(attributes.Int("shared_workspace_bytes", 0, int64_t{1} << 46))) {
  attributes.Int("tile", kAttentionStep, kMaxTile);
}

void AttentionDriver::Run(Context& context, const Problem& problem,
                          const Cache (*caches)[2]) const {
  const Heads& result = problem.result;
  if (!result.batches || !result.heads || !result.positions || !result.depth) {
    if (caches) FillAll(context, kernels_, *caches);
    return;
  }
  const size_t rows = std::min(plan_.tile / kAttentionStep * kAttentionStep, kMostQueryRows);
  const Division division(kernels_, problem, rows);
  plan_.RequireWorkspace(division.WorkerBytes());
  if (division.SharedBytes() > shared_bytes_) {
    Fail("these heads need a shared_workspace_bytes of " + std::to_string(division.SharedBytes()));
  }
  if (caches && !division.CanFill(*caches)) {
    FillAll(context, kernels_, *caches);
    caches = nullptr;
  }
  Scratch shared(context, division.SharedBytes());
  float* partials = shared.floats();
  WorkerScratch workers(context, division.WorkerBytes());
  const size_t items = division.items();
  ForEachRange(context, items, Grain(items, division.ItemCost(), 1), [&](size_t begin, size_t end) {
    workers.With([&](float* scratch) {
      for (size_t item = begin; item < end; ++item) division.Run(item, caches, scratch, partials);
    });
  });
  division.Merge(partials);
}

}  // namespace glufuse
