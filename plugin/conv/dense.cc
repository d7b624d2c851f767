// Chooses the method of a dense convolution from the sizes of each run.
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
    if (allows_winograd_ && RunWinograd(context, convolution, direct, cost)) return;
    cost < direct_cost ? by_taps.Run(context) : direct.Run(context, direct_limits_);
  }

 private:
  // Runs the fastest of Winograd's methods if it costs less than `cost`, and says whether it did.
  bool RunWinograd(Context& context, const Convolution& convolution, const Direct& direct,
                   double cost) const {
    const ConvKernels& kernels = ConvKernelsFor(set_);
    const Window& window = convolution.window;
    const SquareTiling squares(convolution, filters_, kernels);
    const LineTiling rows(convolution, filters_, kernels, false);
    const LineTiling columns(convolution, filters_, kernels, true);
    const Tiling* const tilings[] = {SquareTiling::Suits(window) ? &squares : nullptr,
                                     LineTiling::Suits(window.x) ? &rows : nullptr,
                                     LineTiling::Suits(window.y) ? &columns : nullptr};
    const Tiling* best = nullptr;
    for (const Tiling* tiling : tilings) {
      if (!tiling) continue;
      const Winograd method(*tiling, direct, limits_, set_);
      const double own = method.FitsWorkspace() ? method.Cost() : cost;
      if (own < cost) best = tiling, cost = own;
    }
    if (!best) return false;
    const Winograd method(*best, direct, limits_, set_);
    {
      // These read all the weights, so they are made only once a run needs them.
      const std::lock_guard lock(mutex_);
      if (!guard_) guard_.emplace(filters_);
      if (method.KeepsFilters() && !kept_) {
        kept_.emplace(method.FilterBytes() / sizeof(float));
        method.TransformAllFilters(context, /*is_parallel=*/false, kept_->data());
      }
    }
    method.Run(context, *guard_, zeros_.data(), method.KeepsFilters() ? kept_->data() : nullptr);
    return true;
  }

  const InstructionSet& set_;
  Filters filters_;
  ConvLimits limits_;
  GemmLimits direct_limits_;
  bool allows_winograd_;
  AlignedFloats zeros_;  // One pixel of the padding.
  mutable std::mutex mutex_;
  mutable std::optional<OutlierGuard> guard_;
  mutable std::optional<AlignedFloats> kept_;
};

}  // namespace

std::unique_ptr<Convolver> MakeDense(const Filters& filters, const ConvLimits& limits,
                                     bool allows_winograd, const InstructionSet& set) {
  return std::make_unique<DenseConvolver>(filters, limits, allows_winograd, set);
}

}  // namespace glufuse
