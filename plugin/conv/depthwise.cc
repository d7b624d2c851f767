#include "conv/channelwise.h"
#include "conv/convolvers.h"

namespace glufuse {
namespace {

class Depthwise final : public Convolver {
 public:
  Depthwise(const Filters& filters, const InstructionSet& set)
      : kernels_(*set.conv),
        tap_floats_(RoundUp(filters.width, kCacheLine / sizeof(float))),
        weights_(filters.area * tap_floats_) {
    for (size_t channel = 0; channel < filters.width; ++channel) {
      for (size_t tap = 0; tap < filters.area; ++tap) {
        weights_.data()[tap * tap_floats_ + channel] = filters.At(channel, 0, tap);
      }
    }
  }

  void Run(Context& context, const Convolution& convolution) const override {
    const size_t side = convolution.window.x.kernel;
    const auto convolve = [&](const Stretch& run, WindowRun windows, size_t channel) {
      const size_t tap = windows.rows ? run.rows.begin * side + run.columns.begin : 0;
      windows.weights = {weights_.data() + tap * tap_floats_ + channel, tap_floats_,
                         side * tap_floats_};
      kernels_.depthwise(windows);
      kernels_.finish(convolution.bend,
                      convolution.FinishingAt({windows.out, windows.out_stride}, run.pixel,
                                              windows.pixels, channel, windows.channels));
    };
    ForEachWindows(context, convolution.pieces[0], convolution.batches, convolution.window,
                   convolution.out, convolve);
  }

 private:
  const ConvKernels& kernels_;
  size_t tap_floats_;
  AlignedFloats weights_;  // [tap][channel]
};

}  // namespace

std::unique_ptr<Convolver> MakeDepthwise(const Filters& filters, const ConvLimits&,
                                         const InstructionSet& set) {
  return std::make_unique<Depthwise>(filters, set);
}

}  // namespace glufuse
