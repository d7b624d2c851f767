// Chooses the method of a dense convolution from the sizes of each run.
#include <cmath>
#include <map>
#include <mutex>

#include "conv/tap_by_tap.h"
#include "conv/winograd.h"

namespace glufuse {
namespace {

// The direct method takes at most this many pixels at a time in a node that is planned for
// Winograd's method.
constexpr size_t kMaxDirectPixels = 264;
// A run that costs less than this is not worth the time to estimate the other methods.
constexpr size_t kTinyCost = 3 * kSetupCost;
// A node keeps the filters of at most this many tilings, whatever sizes its runs have.
constexpr size_t kMaxKeptTilings = 6;

// The ways to cut a convolution into Winograd's tiles.
enum class Cut { kSquares, kRows, kColumns, kEachRowApart };

bool Suits(Cut cut, const Window& window) {
  if (cut == Cut::kSquares) return SquareTiling::Suits(window);
  if (cut == Cut::kColumns) return LineTiling::Suits(window.y);
  const size_t rows = window.y.output;
  // In an image that is lower than the window, each row has other taps in the padding.
  const bool is_low = rows > 1 && rows < window.y.kernel && rows <= kMaxKeptTilings;
  return LineTiling::Suits(window.x) && (cut == Cut::kRows || is_low);
}

class DenseConvolver final : public Convolver {
 public:
  DenseConvolver(const Filters& filters, const ConvLimits& limits, bool allows_winograd,
                 const InstructionSet& set)
      : set_(set),
        filters_(filters),
        limits_(limits),
        direct_limits_{limits.pixels, limits.worker_bytes},
        allows_winograd_(allows_winograd),
        zeros_(allows_winograd ? filters.channels : 0) {
    const size_t K = filters.area * filters.channels;
    const size_t rows = std::min(limits.worker_bytes / MinWorkerBytes(1),
                                 limits.shared_bytes / (Direct::RowFloats(K) * sizeof(float)));
    bool fits = rows >= limits.pixels;
    if (allows_winograd) {
      direct_limits_.rows = std::min(rows, kMaxDirectPixels);
      const size_t tiles = limits.pixels / (kTileSide * kTileSide);
      const size_t channels = RoundUp(CeilDiv(K, kFilterSide * kFilterSide), kKStep);
      const size_t floats = tiles * kPatchPoints * (channels + kPanelColumns);
      fits = rows && tiles && floats * sizeof(float) <= limits.worker_bytes;
    }
    if (!fits) {
      Fail("the workspaces do not hold a tile of " + std::to_string(limits.pixels) + " pixels");
    }
  }

  void Run(Context& context, const Convolution& convolution) const override {
    const TapByTap by_taps(filters_, convolution, limits_, set_);
    if (by_taps.Cost() < kTinyCost) return by_taps.Run(context);
    const Direct direct(filters_, convolution, set_);
    if (filters_.area == 1) return direct.Run(context, direct_limits_);
    const double direct_cost = direct.Cost(), cost = std::min(direct_cost, by_taps.Cost());
    if (const auto cut = allows_winograd_ ? FindCut(convolution, direct, cost) : std::nullopt) {
      return ForEachPart(*cut, convolution, direct,
                         [&](const Winograd& part) { RunPart(context, part); });
    }
    cost < direct_cost ? by_taps.Run(context) : direct.Run(context, direct_limits_);
  }

 private:
  // Calls body on the runs of Winograd's method that together compute the convolution.
  template <class Body>
  void ForEachPart(Cut cut, const Convolution& convolution, const Direct& direct, Body body) const {
    const auto with = [&](const Tiling& tiling) { body(Winograd(tiling, direct, limits_, set_)); };
    const ConvKernels& kernels = ConvKernelsFor(set_);
    if (cut == Cut::kSquares)
      return with(SquareTiling(convolution, filters_, kernels, zeros_.data()));
    const LineTiling lines(convolution, filters_, kernels, cut == Cut::kColumns);
    if (cut != Cut::kEachRowApart) return with(lines);
    for (size_t row = 0; row < convolution.window.y.output; ++row) with(lines.OnlyRow(row));
  }

  // Returns the fastest cut, if it costs less than `cost`.
  std::optional<Cut> FindCut(const Convolution& convolution, const Direct& direct,
                             double cost) const {
    std::optional<Cut> best;
    for (const Cut cut : {Cut::kSquares, Cut::kRows, Cut::kColumns, Cut::kEachRowApart}) {
      if (!Suits(cut, convolution.window)) continue;
      double own = 0;
      ForEachPart(cut, convolution, direct, [&](const Winograd& part) {
        own += part.FitsWorkspace() ? part.Cost() : INFINITY;
      });
      if (own < cost) best = cut, cost = own;
    }
    return best;
  }

  void RunPart(Context& context, const Winograd& part) const {
    std::shared_ptr<const AlignedFloats> kept;
    {
      // These read all the weights, so they are made only once a run needs them.
      const std::lock_guard lock(mutex_);
      if (!guard_) guard_.emplace(filters_);
      if (part.KeepsFilters()) kept = KeptFilters(context, part);
    }
    part.Run(context, *guard_, kept ? kept->data() : nullptr);
  }

  std::shared_ptr<const AlignedFloats> KeptFilters(Context& context, const Winograd& part) const {
    if (const auto found = kept_.find(part.Key()); found != kept_.end()) return found->second;
    const auto made = std::make_shared<AlignedFloats>(part.FilterBytes() / sizeof(float));
    part.TransformAllFilters(context, /*is_parallel=*/false, made->data());
    if (kept_.size() == kMaxKeptTilings) kept_.clear();
    return kept_[part.Key()] = made;
  }

  const InstructionSet& set_;
  Filters filters_;
  ConvLimits limits_;
  GemmLimits direct_limits_;
  bool allows_winograd_;
  AlignedFloats zeros_;  // One pixel of the padding.
  mutable std::mutex mutex_;
  mutable std::optional<OutlierGuard> guard_;
  mutable std::map<FilterKey, std::shared_ptr<const AlignedFloats>> kept_;
};

}  // namespace

std::unique_ptr<Convolver> MakeDense(const Filters& filters, const ConvLimits& limits,
                                     bool allows_winograd, const InstructionSet& set) {
  return std::make_unique<DenseConvolver>(filters, limits, allows_winograd, set);
}

}  // namespace glufuse
