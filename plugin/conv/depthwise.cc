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
    const bool has_pixels = x.input && convolution.window.y.input;
    if (slide && has_pixels && x.output >= kMinSlidingPixels)
      return ByStrips(context, convolution, slide);
    ByRuns(context, convolution);
  }

 private:
  static constexpr size_t kMinSlidingPixels = 4;
  // A strip's lines have about this many floats, so that those of one window stay in the L1 cache.
  static constexpr size_t kStripFloats = 4096;
  // A task takes a band of a strip's lines, which is lower if there would be too few tasks.
  static constexpr size_t kMinBandLines = 4, kMaxBandLines = 32, kWantedTasks = 16;
  // An input below 1 MiB is still in the L2 caches, where prefetching would only take cache lines
  // away from another core.
  static constexpr size_t kCachedFloats = 1 << 18;

  // Some pixels of a line of the output. The lines of all images are counted together.
  struct Segment {
    size_t line, left, pixels;
  };

  // Divides the output into vertical strips, and goes down each.
  void ByStrips(Context& context, const Convolution& convolution, Slide slide) const {
    const Window& window = convolution.window;
    const size_t lines = convolution.batches * window.y.output, width = window.x.output;
    // The strips get nearly equal numbers of the kernel's groups of pixels.
    const size_t group_floats = kSlidingPixels * window.x.stride * convolution.out_channels;
    const size_t groups = CeilDiv(width, kSlidingPixels);
    const size_t strips = CeilDiv(groups, std::max<size_t>(1, kStripFloats / group_floats));
    const auto left_of = [&](size_t strip) { return strip * groups / strips * width / groups; };
    const size_t wanted = std::min(CeilDiv(kWantedTasks, strips), CeilDiv(lines, kMinBandLines));
    const size_t bands = std::max(wanted, CeilDiv(lines, kMaxBandLines)), items = bands * strips;
    const size_t cost = convolution.Pixels() / items * convolution.out_channels *
                        (1 + window.Area() / kAdditionsPerElement);
    ForEachRange(context, items, Grain(items, cost, 1), [&](size_t begin, size_t end) {
      for (size_t item = begin; item < end; ++item) {
        const size_t band = item / strips, strip = item % strips;
        const size_t left = left_of(strip), pixels = left_of(strip + 1) - left;
        const size_t bottom = (band + 1) * lines / bands;
        for (size_t line = band * lines / bands; line < bottom; ++line)
          Convolve(convolution, {line, left, pixels}, slide);
      }
    });
  }

  void Convolve(const Convolution& convolution, const Segment& segment, Slide slide) const {
    const Axis &y = convolution.window.y, &x = convolution.window.x;
    const ImageSlice& image = convolution.images[0];
    const size_t batch = segment.line / y.output, row = segment.line % y.output;
    const size_t first_pixel = segment.line * x.output + segment.left;
    const Taps rows = y.TapsOf(row);
    const size_t first_tap = rows.count() ? rows.begin : 0;
    const size_t top = rows.count() ? y.Position(row, first_tap) : 0;
    WindowLine windows = {};
    windows.image = {image.At(batch, top, 0), image.pixel_stride, y.dilation * image.line_stride};
    windows.weights = WeightsAt(x.kernel, first_tap * x.kernel, 0);
    windows.rows = rows.count();
    windows.left = ptrdiff_t(x.Position(segment.left, 0));
    windows.width = x.input;
    windows.channels = convolution.out_channels;
    windows.pixels = segment.pixels;
    windows.out = convolution.out + first_pixel * windows.channels;
    if (convolution.batches * y.input * image.line_stride >= kCachedFloats)
      AimPrefetches(convolution, segment, batch, row, windows);
    const bool is_plain =
        convolution.activation.kind == ActivationKind::kNone && !convolution.residual.data;
    if (is_plain) windows.bias = convolution.bias;
    slide(windows);
    if (is_plain) return;
    convolution.Finish(kernels_, {windows.out, windows.channels}, {first_pixel, segment.pixels}, 0,
                       windows.channels);
  }

  // What comes after a segment is the line below it, or in a single line the next strip.
  static void AimPrefetches(const Convolution& convolution, const Segment& segment, size_t batch,
                            size_t row, WindowLine& windows) {
    const Axis &y = convolution.window.y, &x = convolution.window.x;
    const ImageSlice& image = convolution.images[0];
    const bool goes_down = convolution.batches * y.output > 1;
    const size_t right =
        x.Position(segment.left + (goes_down ? 0 : segment.pixels), x.kernel - x.stride);
    const size_t next = right + (goes_down ? y.Position(row + 1, y.kernel - 1) * x.input : 0);
    windows.next_read = reinterpret_cast<uintptr_t>(image.At(batch, 0, 0)) +
                        next * image.pixel_stride * sizeof(float);
    windows.next_write = reinterpret_cast<uintptr_t>(windows.out) +
                         (goes_down ? x.output : segment.pixels) * windows.channels * sizeof(float);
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
