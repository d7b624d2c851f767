// Pools on channels-last images.
#include "conv/channelwise.h"
#include "ops/op.h"

namespace glufuse {
namespace {

enum class Pool { kMaximum, kAverage, kGlobalAverage };

class Pooling : public Kernel {
 public:
  Pooling(Pool pool, const Attributes& attributes, const InstructionSet& set)
      : kernels_(*set.conv), plan_(attributes), pool_(pool) {
    if (pool == Pool::kGlobalAverage) return;
    window_ = Window::Read(attributes);
    counts_padding_ = pool == Pool::kAverage && attributes.Int("count_include_pad", 0, 1);
    for (const Axis& axis : {window_.y, window_.x}) {
      if (axis.dilation > 1 || window_.padding != Padding::kStated) {
        Fail("a pool's taps must be adjacent, and its padding stated");
      }
      if (std::max(axis.before, axis.after) >= axis.kernel) Fail("a pad is as long as the window");
    }
  }

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    const Piece image = Piece::Of(x);
    const size_t height = size_t(x.shape[1]), width = size_t(x.shape[2]);
    if (!height || !width) Fail("the image " + Describe(x.shape) + " has no pixels");
    Window window = window_;
    if (pool_ == Pool::kGlobalAverage) window.y.kernel = height, window.x.kernel = width;
    window = window.On(height, width);
    const Shape shape = {x.shape[0], int64_t(window.y.output), int64_t(window.x.output),
                         x.shape[3]};
    float* out = static_cast<float*>(context.Output(shape));
    if (ElementCount(shape) == 0) return;
    const auto reduce = [&](const Stretch&, WindowRun windows, size_t) {
      windows.divisor = float(counts_padding_ ? window.Area() : windows.rows * windows.columns);
      (pool_ == Pool::kMaximum ? kernels_.maximum : kernels_.average)(windows);
    };
    ForEachWindows(context, image, size_t(x.shape[0]), window, out, reduce);
  }

 private:
  const ConvKernels& kernels_;
  Plan plan_;
  Pool pool_;
  Window window_;
  bool counts_padding_ = false;
};

}  // namespace

void AddPoolingOps(std::vector<OpDefinition>& ops) {
  const std::pair<const char*, Pool> pools[] = {{"MaxPooling", Pool::kMaximum},
                                                {"AveragePooling", Pool::kAverage},
                                                {"GlobalAveragePooling", Pool::kGlobalAverage}};
  for (const auto& [name, pool] : pools) {
    ops.push_back({name,
                   {Type::kFloat32},
                   {Type::kFloat32},
                   OutputShape::kUnstated,
                   false,
                   Creator<Pooling>(pool)});
  }
}

}  // namespace glufuse
