// Group normalization of channels-last images or sequences, with an activation.
#include <cmath>

#include "activation/attributes.h"
#include "conv/family.h"
#include "conv/problem.h"
#include "host/workers.h"

namespace glufuse {
namespace {

enum GroupNormInput : size_t { kX, kScale, kShift, kInputCount };

// The memory for one image's statistics. Each array has a value for every channel.
// passes/glufuse/families/convolution/plan.py has the same formula.
struct Statistics {
  static size_t Bytes(size_t channels, size_t bands) {
    return RoundUp(channels, kPanelColumns) * (2 * bands * sizeof(double) + 3 * sizeof(float));
  }

  Statistics(float* memory, size_t channels)
      : stride(RoundUp(channels, kPanelColumns)),
        means(memory),
        factors(means + stride),
        bias(factors + stride) {}

  // The sums over a band of pixels. Its squares follow them.
  double* Sums(size_t band) const {
    return reinterpret_cast<double*>(bias + stride) + 2 * band * stride;
  }
  double* Squares(size_t band) const { return Sums(band) + stride; }

  const size_t stride;
  // A value becomes (x - mean) * factor + bias.
  float *const means, *const factors, *const bias;
};

// One entry of the batch.
struct Image {
  const float *x, *scale, *shift;
  float* out;
  size_t pixels, channels;
};

class GroupNormKernel : public Kernel {
 public:
  GroupNormKernel(const Attributes& attributes, const InstructionSet& set)
      : kernels_(ConvKernelsFor(set)),
        plan_(attributes),
        shared_bytes_(size_t(attributes.Int("shared_workspace_bytes", 0, kMaxSharedBytes))),
        activation_(ReadNamedActivation(attributes, /*has_value=*/false)),
        groups_(size_t(attributes.Int("groups", 1, kMaxTile))),
        epsilon_(attributes.Finite("epsilon")) {}

  void Run(Context& context) const override {
    const Tensor x = context.Input(kX);
    if (x.shape.size() < 3 || size_t(x.shape.back()) % groups_ || x.shape.back() > kMaxTile) {
      Fail("an input of the shape " + Describe(x.shape) + " has no " + std::to_string(groups_) +
           " equal groups of channels");
    }
    const size_t channels = size_t(x.shape.back()), batches = size_t(x.shape[0]);
    const float* scale = FloatsOfShape(context.Input(kScale), {x.shape.back()}, "scale");
    const float* shift = FloatsOfShape(context.Input(kShift), {x.shape.back()}, "shift");
    float* out = static_cast<float*>(context.Output(x.shape));
    if (ElementCount(x.shape) == 0) return;
    const size_t size = ElementCount(x.shape, 1), pixels = size / channels;
    const auto image = [&](size_t batch) {
      const float* first = static_cast<const float*>(x.data) + batch * size;
      return Image{first, scale, shift, out + batch * size, pixels, channels};
    };
    const size_t bands = std::min({size / kElementsPerTask, pixels, kMaxNormBands});
    if (bands > 1) {
      if (Statistics::Bytes(channels, bands) > shared_bytes_) {
        Fail("the shared workspace does not hold the statistics");
      }
      Scratch shared(context, Statistics::Bytes(channels, bands));
      for (size_t batch = 0; batch < batches; ++batch) {
        NormalizeByBands(context, image(batch), Statistics(shared.floats(), channels), bands);
      }
      return;
    }
    plan_.RequireWorkspace(Statistics::Bytes(channels, 1));
    WorkerScratch workers(context, Statistics::Bytes(channels, 1));
    ForEachRange(context, batches, Grain(batches, size, 1), [&](size_t begin, size_t end) {
      workers.With([&](float* scratch) {
        const Statistics statistics(scratch, channels);
        for (size_t batch = begin; batch < end; ++batch) {
          AddUp(image(batch), statistics, 0, 0, pixels);
          Combine(image(batch), statistics, 1);
          Apply(image(batch), statistics, 0, pixels);
        }
      });
    });
  }

 private:
  // The bands depend on the sizes alone, so any number of threads gives the same bits.
  void NormalizeByBands(Context& context, const Image& image, const Statistics& statistics,
                        size_t bands) const {
    const auto start = [&](size_t band) { return image.pixels * band / bands; };
    context.ParallelFor(
        bands, [&](size_t band) { AddUp(image, statistics, band, start(band), start(band + 1)); });
    Combine(image, statistics, bands);
    context.ParallelFor(
        bands, [&](size_t band) { Apply(image, statistics, start(band), start(band + 1)); });
  }

  // The image's first pixel is the origin of all sums.
  void AddUp(const Image& image, const Statistics& statistics, size_t band, size_t begin,
             size_t end) const {
    std::fill_n(statistics.Sums(band), 2 * statistics.stride, 0.0);
    kernels_.add_moments({image.x + begin * image.channels, image.x, image.channels, end - begin,
                          statistics.Sums(band), statistics.Squares(band)});
  }

  void Combine(const Image& image, const Statistics& statistics, size_t bands) const {
    double *sums = statistics.Sums(0), *squares = statistics.Squares(0);
    for (size_t band = 1; band < bands; ++band) {
      const double* more = statistics.Sums(band);
      for (size_t i = 0; i < 2 * statistics.stride; ++i) sums[i] += more[i];
    }
    std::fill_n(statistics.means, 3 * statistics.stride, 0.0f);
    const size_t width = image.channels / groups_;
    const double share = 1 / double(image.pixels);
    for (size_t first = 0; first < image.channels; first += width) {
      double mean = 0, variance = 0;
      for (size_t i = first; i < first + width; ++i) mean += image.x[i] + sums[i] * share;
      mean /= double(width);
      // This is the variance within each channel, plus that between the channels.
      for (size_t i = first; i < first + width; ++i) {
        const double own = sums[i] * share, distance = image.x[i] - mean + own;
        variance += std::max(squares[i] * share - own * own, 0.0) + distance * distance;
      }
      const double factor = 1 / std::sqrt(variance / double(width) + epsilon_);
      for (size_t i = first; i < first + width; ++i) {
        statistics.means[i] = float(mean);
        statistics.factors[i] = float(factor * image.scale[i]);
        // The bias makes up for what rounding the mean has lost.
        statistics.bias[i] = float(image.shift[i] + (float(mean) - mean) * factor * image.scale[i]);
      }
    }
  }

  void Apply(const Image& image, const Statistics& statistics, size_t begin, size_t end) const {
    // A part takes 8 KiB, so it is still in the L1 cache for the activation.
    constexpr size_t kPartFloats = 2048;
    const size_t channels = image.channels, part = CeilDiv(kPartFloats, channels);
    for (size_t pixel = begin; pixel < end; pixel += part) {
      const size_t count = std::min(part, end - pixel);
      float* out = image.out + pixel * channels;
      kernels_.scale(
          {image.x + pixel * channels, statistics.means, statistics.factors, channels, count, out});
      kernels_.finish(activation_,
                      {{out, channels}, statistics.bias, {}, {out, channels}, channels, count});
    }
  }

  const ConvKernels& kernels_;
  Plan plan_;
  size_t shared_bytes_;
  Activation activation_;
  size_t groups_;
  double epsilon_;
};

}  // namespace

OpDefinition GroupNormOp() {
  return {.schema = Float32Schema(),
          .node_types = [](const Attributes&) { return Float32Signature(kInputCount, 1); },
          .create = Creator<GroupNormKernel>()};
}

}  // namespace glufuse
