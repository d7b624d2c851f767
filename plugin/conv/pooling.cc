// Pools on channels-last images.
#include "conv/channelwise.h"
#include "conv/family.h"

namespace glufuse {
namespace {

enum class Pool { kMaximum, kAverage, kGlobalAverage };

class Pooling : public Kernel {
 public:
  Pooling(Pool pool, const Attributes& attributes, const InstructionSet& set)
      : kernels_(ConvKernelsFor(set)), plan_(attributes), pool_(pool) {
    if (pool == Pool::kGlobalAverage) return;
    window_ =
        Window::Read(attributes, Padding(attributes.Choice("padding", int(Padding::kSameLower))));
    counts_padding_ = pool == Pool::kAverage && attributes.Int("count_include_pad", 0, 1);
    if (window_.dimensions != 2) Fail("a pool's window must have two dimensions");
    for (const Axis& axis : {window_.y, window_.x}) {
      if (axis.dilation > 1 || window_.padding != Padding::kStated) {
        Fail("a pool's taps must be adjacent, and its padding stated");
      }
      if (std::max(axis.before, axis.after) >= axis.kernel) Fail("a pad is as long as the window");
    }
  }

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    const ImageSlice image = ImageSlice::Of(x);
    const size_t height = size_t(x.shape[1]), width = size_t(x.shape[2]);
    if (!height || !width) Fail("the image " + Describe(x.shape) + " has no pixels");
    Window window = window_;
    if (pool_ == Pool::kGlobalAverage) window.y.kernel = height, window.x.kernel = width;
    const bool keeps_partial = context.conventions().pools_keep_partial_windows;
    window = window.On(height, width,
                       keeps_partial ? Overhang::kGivesPartialWindow : Overhang::kGivesNothing);
    const Shape shape = {x.shape[0], int64_t(window.y.output), int64_t(window.x.output),
                         x.shape[3]};
    float* out = static_cast<float*>(context.Output(shape));
    if (ElementCount(shape) == 0) return;
    if (pool_ == Pool::kGlobalAverage && BandsPay(image, window, size_t(x.shape[0]))) {
      for (size_t batch = 0; batch < size_t(x.shape[0]); ++batch) {
        AverageByBands(context, image, window, batch, out + batch * image.channels);
      }
      return;
    }
    const auto reduce = [&](const PixelRun&, WindowRun windows, size_t) {
      windows.divisor = float(counts_padding_ ? window.Area() : windows.rows * windows.columns);
      (pool_ == Pool::kMaximum ? kernels_.maximum : kernels_.average)(windows);
    };
    ForEachWindows(context, image, size_t(x.shape[0]), window, out, reduce);
  }

 private:
  static constexpr size_t kMaxBands = 16, kBandFloats = 8192;

  static size_t BandsOf(const ImageSlice& image, const Window& window) {
    const size_t tasks = window.Area() * image.channels / kElementsPerTask;
    return std::min({tasks, kMaxBands, window.y.kernel, kBandFloats / image.channels});
  }

  // Bands pay unless dividing by batch entries and channels gives at least twice as many tasks.
  static bool BandsPay(const ImageSlice& image, const Window& window, size_t batches) {
    const size_t bands = BandsOf(image, window);
    return bands > 1 && 2 * bands > batches * CeilDiv(image.channels, kStripChannels);
  }

  // Sums the image in bands of lines. Each band is read in order, and usually by the thread that
  // wrote it.
  void AverageByBands(Context& context, const ImageSlice& image, const Window& window, size_t batch,
                      float* out) const {
    alignas(kCacheLine) float sums[kBandFloats];
    const size_t bands = BandsOf(image, window), height = window.y.kernel;
    const auto add_up = [&](Grid<const float> pixels, size_t rows, size_t columns, float* to,
                            size_t divisor) {
      kernels_.average({pixels, {}, rows, columns, 0, image.channels, 1, to, 0, float(divisor)});
    };
    context.ParallelFor(bands, [&](size_t band) {
      const size_t top = height * band / bands, bottom = height * (band + 1) / bands;
      add_up({image.At(batch, top, 0), image.pixel_stride, image.line_stride}, bottom - top,
             window.x.kernel, sums + band * image.channels, 1);
    });
    add_up({sums, image.channels}, 1, bands, out, window.Area());
  }

  const ConvKernels& kernels_;
  Plan plan_;
  Pool pool_;
  Window window_;
  bool counts_padding_ = false;
};

}  // namespace

void AddPoolingOps(Registry& registry) {
  const Signature types = {{Type::kFloat32}, {Type::kFloat32}};
  const std::pair<const char*, Pool> pools[] = {{"MaxPooling", Pool::kMaximum},
                                                {"AveragePooling", Pool::kAverage},
                                                {"GlobalAveragePooling", Pool::kGlobalAverage}};
  for (const auto& [name, pool] : pools) {
    registry.Add(name, {.schema = {.signatures = {types}}, .create = Creator<Pooling>(pool)});
  }
}

}  // namespace glufuse
