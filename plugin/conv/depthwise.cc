#include "conv/channelwise.h"
#include "conv/convolvers.h"

namespace glufuse {
namespace {

class Depthwise final : public Convolver {
 public:
  Depthwise(const Filters& filters, const InstructionSet& set)
      : kernels_(ConvKernelsFor(set)),
        tap_floats_(RoundUp(filters.columns, kLineFloats) | kLineFloats),
        weights_(filters.area * tap_floats_) {
    for (size_t channel = 0; channel < filters.columns; ++channel) {
      for (size_t tap = 0; tap < filters.area; ++tap) {
        weights_.data()[tap * tap_floats_ + channel] =
            filters.At(channel / kPanelColumns, tap, 0)[channel % kPanelColumns];
      }
    }
  }

  void Run(Context& context, const Convolution& convolution) const override {
    const Axis& x = convolution.window.x;
    const Slide slide = x.dilation == 1 ? kernels_.slide_for(x.kernel, x.stride) : nullptr;
    if (slide && SuitsLines(convolution)) return ByLines(context, convolution, slide);
    ByRuns(context, convolution);
  }

 private:
  static constexpr size_t kMinSlidingPixels = 4, kEnoughLines = 16;
  // An input below 1 MiB is still in the L2 caches, where prefetching would only take cache lines
  // away from another core.
  static constexpr size_t kCachedFloats = 1 << 18;

  // Whether to divide the work by lines of the output. A few long lines would leave threads idle.
  static bool SuitsLines(const Convolution& convolution) {
    const Axis &y = convolution.window.y, &x = convolution.window.x;
    const size_t lines = convolution.batches * y.output;
    const bool divides = lines >= std::min(kEnoughLines, x.output / kEnoughLines);
    return divides && x.input && y.input && x.output >= kMinSlidingPixels;
  }

  void ByLines(Context& context, const Convolution& convolution, Slide slide) const {
    const Window& window = convolution.window;
    const size_t lines = convolution.batches * window.y.output;
    const size_t cost =
        window.x.output * convolution.out_channels * (1 + window.Area() / kAdditionsPerElement);
    ForEachRange(context, lines, Grain(lines, cost, 1), [&](size_t begin, size_t end) {
      for (size_t line = begin; line < end; ++line) {
        const WindowLine windows = LineAt(convolution, line);
        slide(windows);
        convolution.Finish(kernels_, {windows.out, windows.channels},
                           {line * windows.pixels, windows.pixels}, 0, windows.channels);
      }
    });
  }

  WindowLine LineAt(const Convolution& convolution, size_t line) const {
    const Axis &y = convolution.window.y, &x = convolution.window.x;
    const ImageSlice& image = convolution.images[0];
    const Taps rows = y.TapsOf(line % y.output);
    const size_t first_tap = rows.count() ? rows.begin : 0;
    const size_t top = rows.count() ? y.Position(line % y.output, first_tap) : 0;
    WindowLine windows = {};
    windows.image = {image.At(line / y.output, top, 0), image.pixel_stride,
                     y.dilation * image.line_stride};
    windows.weights = WeightsAt(x.kernel, first_tap * x.kernel, 0);
    windows.rows = rows.count();
    windows.before = x.before;
    windows.width = x.input;
    windows.channels = convolution.out_channels;
    windows.pixels = x.output;
    windows.out = convolution.out + line * x.output * convolution.out_channels;
    if (convolution.batches * y.input * image.line_stride < kCachedFloats) return windows;
    windows.next_read = reinterpret_cast<uintptr_t>(windows.image.data) +
                        windows.rows * windows.image.line_stride * sizeof(float);
    return windows;
  }

  Grid<const float> WeightsAt(size_t side, size_t tap, size_t channel) const {
    return {weights_.data() + tap * tap_floats_ + channel, tap_floats_, side * tap_floats_};
  }

  void ByRuns(Context& context, const Convolution& convolution) const {
    const size_t side = convolution.window.x.kernel;
    const auto convolve = [&](const PixelRun& run, WindowRun windows, size_t channel) {
      const size_t tap = windows.rows ? run.rows.begin * side + run.columns.begin : 0;
      windows.weights = WeightsAt(side, tap, channel);
      kernels_.depthwise(windows);
      convolution.Finish(kernels_, {windows.out, windows.out_stride}, {run.pixel, windows.pixels},
                         channel, windows.channels);
    };
    ForEachWindows(context, convolution.images[0], convolution.batches, convolution.window,
                   convolution.out, convolve);
  }

  const ConvKernels& kernels_;
  // The floats of one tap take an odd number of cache lines, so that the taps spread over the
  // cache's sets.
  size_t tap_floats_;
  AlignedFloats weights_;  // [tap][channel]
};

}  // namespace

std::unique_ptr<Convolver> MakeDepthwise(const Filters& filters, const InstructionSet& set) {
  return std::make_unique<Depthwise>(filters, set);
}

}  // namespace glufuse
