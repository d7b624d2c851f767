// A convolution of channels-last images, with its bias, activation and residual.
#include "activation/attributes.h"
#include "conv/convolvers.h"
#include "conv/family.h"
#include "host/operands.h"

namespace glufuse {
namespace {

enum ConvolutionInput : size_t { kWeights, kScales, kFilterBias, kGate, kResidual, kFirstImage };

// The channels of an input that are read, given as the start and end of a Slice.
class ChannelRange {
 public:
  ChannelRange(const Attributes& attributes, const std::string& name) {
    const std::vector<double> bounds = attributes.Values(name, Type::kInt64, 2);
    if (bounds[0] < 0 || bounds[1] <= bounds[0]) Fail("attribute '" + name + "' is out of range");
    constexpr double kPastAll = 0x1p62;
    begin_ = size_t(std::min(bounds[0], kPastAll));
    end_ = size_t(std::min(bounds[1], kPastAll));
  }

  // Returns these channels of the tensor, and changes the tensor's shape to theirs.
  ImageSlice Of(Tensor& tensor) const {
    ImageSlice image = ImageSlice::Of(tensor);
    const size_t begin = std::min(begin_, image.channels);
    if (ElementCount(tensor.shape)) image.data += begin;
    image.channels = std::min(end_, image.channels) - begin;
    tensor.shape[3] = int64_t(image.channels);
    return image;
  }

 private:
  size_t begin_, end_;
};

size_t ReadImageCount(const Attributes& attributes) {
  return size_t(attributes.Int("images", 1, kMaxImages));
}

class ConvolutionKernel : public Kernel {
 public:
  ConvolutionKernel(const Attributes& attributes, const InstructionSet& set)
      : set_(set),
        window_(Window::Read(attributes,
                             Padding(attributes.Int("padding", 0, int(Padding::kSameLower))))),
        activation_(ReadNamedActivation(attributes, /*has_value=*/false)),
        groups_(size_t(attributes.Int("group", 1, kMaxTile))),
        is_gated_(attributes.Int("is_gated", 0, 1)),
        adds_residual_(attributes.Int("adds_residual", 0, 1)),
        residual_range_(attributes, "residual_channels") {
    const Plan plan(attributes);
    const int64_t shared = attributes.Int("shared_workspace_bytes", 0, int64_t{1} << 46);
    limits_ = {plan.tile, plan.workspace_bytes, size_t(shared)};
    for (size_t i = 0, images = ReadImageCount(attributes); i < images; ++i) {
      const std::string end = "_" + std::to_string(i);
      const int64_t upsampling = attributes.Int("upsampling" + end, 1, kMaxUpsampling);
      sources_.push_back({ChannelRange(attributes, "channels" + end), size_t(upsampling)});
    }
    make_ = Choose(attributes.Int("winograd", 0, 1));
    const auto weights = attributes.ConstantInput(kWeights);
    const auto scales = attributes.ConstantInput(kScales),
               bias = attributes.ConstantInput(kFilterBias);
    if (weights && scales && bias) prepared_ = Prepare(*weights, *scales, *bias);
  }

  void Run(Context& context) const override {
    std::optional<Prepared> own;
    if (!prepared_)
      own = Prepare(context.Input(kWeights), context.Input(kScales), context.Input(kFilterBias));
    const Prepared& prepared = own ? *own : *prepared_;
    Convolution convolution = ReadImage(context, prepared.channels);
    convolution.out_channels = prepared.out_channels;
    convolution.bias = prepared.bias.data();
    convolution.activation = activation_;
    const Window& window = convolution.window;
    const Shape shape = {int64_t(convolution.batches), int64_t(window.y.output),
                         int64_t(window.x.output), int64_t(prepared.out_channels)};
    Tensor added = adds_residual_ ? context.Input(kResidual) : Tensor{{}, shape, nullptr};
    const ImageSlice residual = adds_residual_ ? residual_range_.Of(added) : ImageSlice{};
    const bool broadcasts = added.shape != shape;
    const Shape whole = broadcasts ? Operands::Broadcast(shape, added.shape).shape : shape;
    convolution.out = static_cast<float*>(context.Output(whole));
    if (ElementCount(whole) == 0) return;
    if (!broadcasts) convolution.residual = residual;
    prepared.convolver->Run(context, convolution);
    if (!broadcasts) return;
    // The results lie at the start of the output and may be broadcast over it, so the last elements
    // are written first.
    const Operands operands = Operands::Broadcast(shape, added.shape);
    for (size_t out = ElementCount(whole); out-- > 0;) {
      const auto [sum, index] = operands.Sources(out);
      const size_t pixel = index / residual.channels, channel = index % residual.channels;
      convolution.out[out] =
          convolution.out[sum] + residual.data[pixel * residual.pixel_stride + channel];
    }
  }

 private:
  struct Source {
    ChannelRange range;
    size_t upsampling;
  };
  struct Prepared {
    std::unique_ptr<Convolver> convolver;
    AlignedFloats bias;
    size_t channels, out_channels;
  };

  MakeConvolver Choose(bool is_winograd) const {
    if (groups_ > 1) {
      if (sources_.size() > 1 || sources_[0].upsampling > 1 || is_gated_ || is_winograd) {
        Fail("a depthwise convolution reads one tensor, as it is");
      }
      return MakeDepthwise;
    }
    if (!is_winograd) return MakeDirect;
    for (const Axis& axis : {window_.y, window_.x}) {
      if (axis.kernel != 3 || axis.stride != 1 || axis.dilation != 1 || is_gated_) {
        Fail("Winograd's method takes adjacent 3x3 windows, and no gate");
      }
    }
    return MakeWinograd;
  }

  Prepared Prepare(const Tensor& weights, const Tensor& scales, const Tensor& bias) const {
    const Shape& shape = weights.shape;
    const bool fits = shape.size() == 4 && ElementCount(shape) > 0 &&
                      size_t(shape[2]) == window_.y.kernel &&
                      size_t(shape[3]) == window_.x.kernel &&
                      (groups_ == 1 || (size_t(shape[0]) == groups_ && shape[1] == 1));
    if (!fits) Fail("weights of the shape " + Describe(shape) + " do not fit the attributes");
    if (scales.shape != Shape{shape[0], 1, 1, 1})
      Fail("the scales have the shape " + Describe(scales.shape));
    if (bias.shape != Shape{shape[0]}) Fail("the bias has the shape " + Describe(bias.shape));
    const Filters filters{static_cast<const float*>(weights.data),
                          static_cast<const float*>(scales.data), size_t(shape[0]),
                          size_t(shape[1]), window_.Area()};
    Prepared prepared{make_(filters, limits_, set_),
                      AlignedFloats(RoundUp(filters.out_channels, kPanelColumns)),
                      filters.channels * groups_, filters.out_channels};
    std::copy_n(static_cast<const float*>(bias.data), filters.out_channels, prepared.bias.data());
    return prepared;
  }

  Convolution ReadImage(Context& context, size_t channels) const {
    Convolution convolution;
    Shape pixels;
    for (const Source& source : sources_) {
      Tensor tensor = context.Input(kFirstImage + convolution.image_count);
      ImageSlice& image = convolution.images[convolution.image_count++];
      image = source.range.Of(tensor);
      image.upsampling = source.upsampling;
      convolution.channels += std::min(image.channels, channels + 1);
      const auto side = [&](size_t axis) {
        return int64_t(ElementCount({tensor.shape[axis], int64_t(source.upsampling)}));
      };
      const Shape own = {tensor.shape[0], side(1), side(2)};
      if (!pixels.empty() && own != pixels) {
        Fail("images of " + Describe(pixels) + " and " + Describe(own) + " cannot be joined");
      }
      pixels = own;
    }
    if (convolution.channels != channels) {
      Fail("the input lacks the weights' " + std::to_string(channels) + " channels, or has more");
    }
    convolution.batches = size_t(pixels[0]);
    convolution.window = window_.On(size_t(pixels[1]), size_t(pixels[2]), Overhang::kFails);
    if (!is_gated_) return convolution;
    const Tensor gate = context.Input(kGate);
    convolution.gate_stride = ImageSlice::Of(gate).batch_stride;
    if (gate.shape != Shape{gate.shape[0], 1, 1, int64_t(channels)}) {
      Fail("the gate has the shape " + Describe(gate.shape));
    }
    convolution.gate = static_cast<const float*>(gate.data);
    convolution.batches = size_t(Operands::Broadcast({pixels[0]}, {gate.shape[0]}).shape[0]);
    return convolution;
  }

  const InstructionSet& set_;
  Window window_;
  Activation activation_;
  size_t groups_;
  bool is_gated_, adds_residual_;
  ChannelRange residual_range_;
  std::vector<Source> sources_;
  ConvLimits limits_;
  MakeConvolver make_;
  std::optional<Prepared> prepared_;  // Empty if a run can override the weights.
};

Signature ConvolutionTypes(const Attributes& attributes) {
  return {std::vector(kFirstImage + ReadImageCount(attributes), Type::kFloat32), {Type::kFloat32}};
}

}  // namespace

OpDefinition ConvolutionOp() {
  return {.schema = VariadicSchema({Type::kFloat32}, Type::kFloat32),
          .node_types = ConvolutionTypes,
          .create = Creator<ConvolutionKernel>()};
}

}  // namespace glufuse
