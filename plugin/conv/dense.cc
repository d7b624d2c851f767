// Chooses the method of a dense convolution from the sizes of each run.
#include <cmath>
#include <map>
#include <mutex>

#include "conv/line_by_line.h"
#include "conv/tap_by_tap.h"
#include "conv/winograd.h"
#include "host/workers.h"

namespace glufuse {
namespace {

// The direct method takes at most this many pixels at a time in a node that is planned for
// Winograd's method.
constexpr size_t kMaxDirectPixels = 264;
// A run that costs less than this is not worth the time to estimate the other methods.
constexpr size_t kTinyCost = 3 * kSetupCost;
// Winograd's method must win by this factor. Its transforms take many instructions, so it slows
// down more than the others do when it shares its core with another thread.
constexpr double kWinogradMargin = 1.07;
// It also gains less from threads in a small run. Its transforms wait for the pixels that another
// core holds, while the other methods multiply in the meantime.
constexpr double kSmallTaskMargin = 1.25;
// Below this range the other methods gain little from threads either.
constexpr size_t kMinSmallCost = 2 * kMinParallelConvWork, kMaxSmallCost = 5 * kMinParallelConvWork;
// A node keeps the filters of at most this many tilings, whatever sizes its runs have.
constexpr size_t kMaxKeptTilings = 6;
// A row with more multiply-adds than this is worth dividing among threads.
constexpr size_t kMaxShortRowWork = 4 * kMinParallelWork;

// The ways to cut a convolution into Winograd's tiles.
enum class Cut { kSquares, kRows, kColumns, kEachRowApart };

size_t PartsOf(Cut cut, const Window& window) {
  return cut == Cut::kEachRowApart ? window.y.output : 1;
}

enum class Method { kDirect, kLines, kTaps, kWinograd };
struct Choice {
  void Consider(const Choice& other) {
    if (other.cost < cost) *this = other;
  }

  Method method;
  double cost = 0;  // its estimate, with any margin
  Cut cut = {};     // for Winograd's method
};

// All that a node's choice depends on: the batch, the height, the width and each image's stride.
using Sizes = std::array<size_t, 3 + kMaxImages>;

Sizes SizesOf(const Convolution& convolution) {
  Sizes sizes = {convolution.batches, convolution.window.y.input, convolution.window.x.input};
  for (size_t i = 0; i < convolution.images.size(); ++i)
    sizes[3 + i] = convolution.images[i].pixel_stride;
  return sizes;
}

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
        zeros_(filters.channels) {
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
    const Choice choice = ChoiceFor(convolution);
    if (choice.method == Method::kLines)
      return LineByLine(filters_, convolution, zeros_.data(), set_).Run(context);
    if (choice.method == Method::kTaps)
      return TapByTap(filters_, convolution, set_).Run(context, choice.cost);
    const Direct direct(filters_, convolution, set_);
    if (choice.method == Method::kDirect) return direct.Run(context, direct_limits_);
    RunWinograd(context, choice.cut, convolution, direct);
  }

 private:
  // Estimating the methods takes a tenth of a small layer's time, so the last choice is kept.
  Choice ChoiceFor(const Convolution& convolution) const {
    const Sizes sizes = SizesOf(convolution);
    const std::lock_guard lock(mutex_);
    if (sizes != last_sizes_) last_choice_ = Choose(convolution), last_sizes_ = sizes;
    return last_choice_;
  }

  Choice Choose(const Convolution& convolution) const {
    Choice best = {Method::kTaps, TapByTap(filters_, convolution, set_).Cost(limits_)};
    const Choice by_lines = {Method::kLines,
                             LineByLine(filters_, convolution, zeros_.data(), set_).Cost(limits_)};
    best.Consider(by_lines);
    if (best.cost < kTinyCost) return best;
    // A 1x1 window has no taps to leave out, so going tap by tap saves it only the setup.
    if (filters_.area == 1) best = by_lines;
    const Direct direct(filters_, convolution, set_);
    // On few pixels the direct method uses no threads, although reading the weights takes long.
    const bool loses_threads =
        best.cost >= kMinParallelConvWork && !direct.ProductShape().IsParallel();
    best.Consider({Method::kDirect, (loses_threads ? kSmallTaskMargin : 1) * direct.Cost()});
    const bool has_small_tasks = best.cost >= kMinSmallCost && best.cost < kMaxSmallCost;
    const double margin = has_small_tasks ? kSmallTaskMargin : kWinogradMargin;
    for (const Cut cut : {Cut::kSquares, Cut::kRows, Cut::kColumns, Cut::kEachRowApart}) {
      if (allows_winograd_ && Suits(cut, convolution.window))
        best.Consider({Method::kWinograd, margin * CostOf(cut, convolution, direct), cut});
    }
    return best;
  }

  // Calls body on the runs of Winograd's method from `begin` to `end`, of those that together
  // compute the convolution.
  template <class Body>
  void ForEachPart(Cut cut, const Convolution& convolution, const Direct& direct, size_t begin,
                   size_t end, Body body) const {
    const auto with = [&](const Tiling& tiling) { body(Winograd(tiling, direct, limits_, set_)); };
    const ConvKernels& kernels = ConvKernelsFor(set_);
    if (cut == Cut::kSquares)
      return with(SquareTiling(convolution, filters_, kernels, zeros_.data()));
    const LineTiling lines(convolution, filters_, kernels, cut == Cut::kColumns);
    if (cut != Cut::kEachRowApart) return with(lines);
    for (size_t row = begin; row < end; ++row) with(lines.OnlyRow(row));
  }

  double CostOf(Cut cut, const Convolution& convolution, const Direct& direct) const {
    double cost = 0;
    ForEachPart(
        cut, convolution, direct, 0, PartsOf(cut, convolution.window),
        [&](const Winograd& part) { cost += part.FitsWorkspace() ? part.Cost() : INFINITY; });
    return cost;
  }

  void RunWinograd(Context& context, Cut cut, const Convolution& convolution,
                   const Direct& direct) const {
    const size_t parts = PartsOf(cut, convolution.window);
    // Threads share short rows better if each takes a whole one.
    size_t work = 0;
    bool are_short = parts > 1;
    if (are_short) {
      ForEachPart(cut, convolution, direct, 0, parts, [&](const Winograd& part) {
        work += part.Work();
        are_short &= part.Work() <= kMaxShortRowWork && !part.NeedsSharedWorkspace();
      });
    }
    const size_t grain = are_short && work >= kMinParallelConvWork ? 1 : parts;
    ForEachRange(context, parts, grain, [&](size_t begin, size_t end) {
      ForEachPart(cut, convolution, direct, begin, end,
                  [&](const Winograd& part) { RunPart(context, part, !are_short); });
    });
  }

  void RunPart(Context& context, const Winograd& part, bool may_use_threads) const {
    std::shared_ptr<const AlignedFloats> kept;
    {
      // These read all the weights, so they are made only once a run needs them.
      const std::lock_guard lock(mutex_);
      if (!guard_) guard_.emplace(filters_);
      if (part.KeepsFilters()) kept = KeptFilters(context, part);
    }
    part.Run(context, *guard_, kept ? kept->data() : nullptr, may_use_threads);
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
  mutable Sizes last_sizes_ = {};
  mutable Choice last_choice_ = {};
  mutable std::optional<OutlierGuard> guard_;
  mutable std::map<FilterKey, std::shared_ptr<const AlignedFloats>> kept_;
};

}  // namespace

std::unique_ptr<Convolver> MakeDense(const Filters& filters, const ConvLimits& limits,
                                     bool allows_winograd, const InstructionSet& set) {
  return std::make_unique<DenseConvolver>(filters, limits, allows_winograd, set);
}

}  // namespace glufuse
