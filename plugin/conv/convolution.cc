// A convolution of channels-last images, with its bias, activation and residual.
#include <array>
#include <cstring>

#include "activation/attributes.h"
#include "conv/convolvers.h"
#include "conv/family.h"
#include "host/operands.h"
#include "host/workers.h"

namespace glufuse {
namespace {

enum ConvolutionInput : size_t { kWeights, kSlopes, kFilterBias, kGate, kResidual, kFirstImage };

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
  ConvolutionKernel(PackFilters pack, const Attributes& attributes, const InstructionSet& set)
      : set_(set),
        pack_(pack),
        window_(Window::Read(attributes,
                             Padding(attributes.Int("padding", 0, int(Padding::kSameLower))))),
        activation_(ReadNamedActivation(attributes, /*has_value=*/false)),
        groups_(size_t(attributes.Int("group", 1, kMaxTile))),
        is_gated_(attributes.Int("is_gated", 0, 1)),
        adds_residual_(attributes.Int("adds_residual", 0, 1)),
        activates_sum_(attributes.Int("activates_sum", 0, 1)),
        has_slopes_(attributes.Int("has_slopes", 0, 1)),
        is_glu_(attributes.Int("is_glu", 0, 1)),
        allows_winograd_(attributes.Int("winograd", 0, 1)),
        residual_range_(attributes, "residual_channels") {
    const Plan plan(attributes);
    const int64_t shared = attributes.Int("shared_workspace_bytes", 0, kMaxSharedBytes);
    limits_ = {plan.tile, plan.workspace_bytes, size_t(shared)};
    for (size_t i = 0, images = ReadImageCount(attributes); i < images; ++i) {
      const std::string end = "_" + std::to_string(i);
      const int64_t upsampling = attributes.Int("upsampling" + end, 1, kMaxUpsampling);
      if (upsampling > 1 && window_.dimensions == 1) Fail("only an image can be upsampled");
      sources_.push_back({ChannelRange(attributes, "channels" + end), size_t(upsampling)});
    }
    RequireKnownForm();
    if (!pack) ReadFilterShape(attributes);
    const auto weights = attributes.ConstantInput(kWeights);
    const auto slopes = attributes.ConstantInput(kSlopes),
               bias = attributes.ConstantInput(kFilterBias);
    if (weights && slopes && bias) prepared_ = Prepare(*weights, *slopes, *bias);
  }

  void Run(Context& context) const override {
    std::optional<Prepared> own;
    if (!prepared_)
      own = Prepare(context.Input(kWeights), context.Input(kSlopes), context.Input(kFilterBias));
    const Prepared& prepared = own ? *own : *prepared_;
    Convolution convolution = ReadImage(context, prepared.channels);
    convolution.out_channels = prepared.out_channels;
    convolution.bias = prepared.bias.data();
    convolution.activation = activation_;
    convolution.slopes = has_slopes_ ? prepared.slopes.data() : nullptr;
    convolution.activates_sum = activates_sum_;
    convolution.is_glu = is_glu_;
    const Window& window = convolution.window;
    const Shape shape = {int64_t(convolution.batches), int64_t(window.y.output),
                         int64_t(window.x.output), int64_t(prepared.out_channels)};
    if (adds_residual_) return RunWithResidual(context, *prepared.convolver, convolution, shape);
    convolution.out = OutputImage(context, shape);
    if (ElementCount(shape)) prepared.convolver->Run(context, convolution);
  }

 private:
  struct Source {
    ChannelRange range;
    size_t upsampling;
  };
  struct Prepared {
    std::unique_ptr<Convolver> convolver;
    AlignedFloats bias, slopes;
    size_t channels, out_channels;
  };

  void RequireKnownForm() const {
    const bool is_plain = sources_.size() == 1 && sources_[0].upsampling == 1 && !is_gated_;
    if (groups_ > 1 && (!is_plain || allows_winograd_ || is_glu_)) {
      Fail("a depthwise convolution reads one tensor, as it is, and has no GLU");
    }
    if (allows_winograd_ && is_gated_) Fail("Winograd's method takes no gate");
    if (has_slopes_ && activation_.kind != ActivationKind::kLeakyRelu) {
      Fail("only a LeakyReLU has slopes");
    }
    if (is_glu_ && (activates_sum_ || has_slopes_)) {
      Fail("a GLU has no slopes, and comes before the residual");
    }
  }

  void ReadFilterShape(const Attributes& attributes) {
    const std::vector<double> sizes =
        attributes.Values("filter_shape", Type::kInt64, window_.dimensions + 2);
    const auto is_valid = [](double size) { return size >= 1 && size <= kMaxTile; };
    if (!std::all_of(sizes.begin(), sizes.end(), is_valid) || (is_glu_ && size_t(sizes[0]) % 2)) {
      Fail("attribute 'filter_shape' is out of range");
    }
    filter_count_ = size_t(sizes.front());
    group_channels_ = size_t(sizes.back());
  }

  // Float32 weights are read in place.
  Filters ViewFilters(const Tensor& weights) const {
    const size_t columns = is_glu_ ? RoundUp(filter_count_, kPanelColumns) : filter_count_;
    Filters filters{columns, group_channels_, window_.Area()};
    RequireShape(weights, {int64_t(filters.Panels()), int64_t(filters.PaddedK()), kPanelColumns},
                 "weights");
    filters.data = static_cast<const float*>(weights.data);
    if (weights.type != Type::kFloat32) {
      set_.floats->widen(weights.type, weights.data, filters.Allocate(),
                         ElementCount(weights.shape));
    }
    return filters;
  }

  Prepared Prepare(const Tensor& weights, const Tensor& slopes, const Tensor& bias) const {
    const Filters filters = pack_ ? pack_(weights, slopes, window_) : ViewFilters(weights);
    const size_t count = pack_ ? filters.columns : filter_count_;
    if (groups_ > 1 && (count != groups_ || filters.channels != 1)) {
      Fail("weights of the shape " + Describe(weights.shape) + " do not fit the attributes");
    }
    const size_t padded = filters.Panels() * kPanelColumns, half = count / 2;
    Prepared prepared{groups_ > 1 ? MakeDepthwise(filters, set_)
                                  : MakeDense(filters, limits_, allows_winograd_, set_),
                      AlignedFloats(padded), AlignedFloats(has_slopes_ ? padded : 0),
                      filters.channels * groups_, is_glu_ ? half : count};
    const float* values = FloatsOfShape(bias, {int64_t(count)}, "bias");
    for (size_t i = 0; i < count; ++i) {
      const size_t column = is_glu_ ? i % half / kGluColumns * kPanelColumns +
                                          i / half * kGluColumns + i % half % kGluColumns
                                    : i;
      prepared.bias.data()[column] = values[i];
    }
    if (has_slopes_) {
      std::copy_n(FloatsOfShape(slopes, {int64_t(count)}, "slopes"), count, prepared.slopes.data());
    }
    return prepared;
  }

  // Returns an input with four axes. A sequence counts as an image of one row.
  Tensor ImageAt(Context& context, size_t index) const {
    Tensor tensor = context.Input(index);
    if (window_.dimensions == 2) return tensor;
    if (tensor.shape.size() != 3) {
      Fail("an input has the shape " + Describe(tensor.shape) + ", but needs rank 3");
    }
    tensor.shape.insert(tensor.shape.begin() + 1, {1});
    return tensor;
  }

  float* OutputImage(Context& context, const Shape& shape) const {
    if (window_.dimensions == 1)
      return static_cast<float*>(context.Output({shape[0], shape[2], shape[3]}));
    return static_cast<float*>(context.Output(shape));
  }

  void RunWithResidual(Context& context, const Convolver& convolver, Convolution& convolution,
                       const Shape& shape) const {
    Tensor added = ImageAt(context, kResidual);
    const size_t bytes = ElementCount(added.shape) * sizeof(float);
    ImageSlice residual = residual_range_.Of(added);
    const bool is_alike = added.shape == shape;
    const Shape whole = is_alike ? shape : Operands::Broadcast(shape, added.shape).shape;
    convolution.out = OutputImage(context, whole);
    if (ElementCount(whole) == 0) return;
    // The output may be the residual's memory. That is safe only if each result replaces the value
    // that is added to it. A depthwise convolution first stores its sums there.
    const bool is_safe = added.data != convolution.out || (is_alike && groups_ == 1);
    Scratch copy(context, is_safe ? 0 : bytes);
    if (copy.floats()) {
      std::memcpy(copy.floats(), added.data, bytes);
      residual.data = copy.floats() + (residual.data - convolution.out);
    }
    if (!is_alike) {
      if (whole != shape || added.shape != Shape{added.shape[0], 1, 1, shape[3]}) {
        return RunAndBroadcast(context, convolver, convolution, shape, residual, added.shape);
      }
      residual.pixel_stride = 0;
    }
    convolution.residual = residual;
    convolver.Run(context, convolution);
  }

  // The slow way, for a residual that broadcasts against the result in an unusual manner.
  void RunAndBroadcast(Context& context, const Convolver& convolver, Convolution convolution,
                       const Shape& shape, const ImageSlice& residual, const Shape& added) const {
    const float* slopes = convolution.slopes;
    if (activates_sum_) convolution.activation = {}, convolution.slopes = nullptr;
    convolver.Run(context, convolution);
    const Operands operands = Operands::Broadcast(shape, added);
    const size_t channels = size_t(shape[3]);
    // The results lie at the start of the output and may be broadcast over it, so the last elements
    // are written first.
    for (size_t out = ElementCount(operands.shape); out-- > 0;) {
      const auto [sum, index] = operands.Sources(out);
      const size_t pixel = index / residual.channels, channel = index % residual.channels;
      convolution.out[out] =
          convolution.out[sum] + residual.data[pixel * residual.pixel_stride + channel];
    }
    if (!activates_sum_) return;
    // A result of one channel may have been broadcast to more, which then share its slope.
    const AlignedFloats no_bias(RoundUp(channels, kPanelColumns));
    ConvKernelsFor(set_).finish(activation_, {.sums = {convolution.out, channels},
                                              .bias = no_bias.data(),
                                              .residual = {},
                                              .out = {convolution.out, channels},
                                              .channels = channels,
                                              .pixels = ElementCount(operands.shape) / channels,
                                              .slopes = slopes});
  }

  Convolution ReadImage(Context& context, size_t channels) const {
    Convolution convolution;
    std::array<int64_t, 3> pixels = {};  // the batch, the height and the width
    for (const Source& source : sources_) {
      Tensor tensor = ImageAt(context, kFirstImage + convolution.images.size());
      convolution.images.push_back(source.range.Of(tensor));
      ImageSlice& image = convolution.images.back();
      image.upsampling = source.upsampling;
      convolution.channels += std::min(image.channels, channels + 1);
      const auto side = [&](size_t axis) {
        if (source.upsampling == 1) return tensor.shape[axis];
        return int64_t(ElementCount({tensor.shape[axis], int64_t(source.upsampling)}));
      };
      const std::array own = {tensor.shape[0], side(1), side(2)};
      if (convolution.images.size() > 1 && own != pixels) {
        Fail("images of " + Describe(Shape(pixels.begin(), pixels.end())) + " and " +
             Describe(Shape(own.begin(), own.end())) + " cannot be joined");
      }
      pixels = own;
    }
    if (convolution.channels != channels) {
      Fail("the input lacks the weights' " + std::to_string(channels) + " channels, or has more");
    }
    convolution.batches = size_t(pixels[0]);
    convolution.window = window_.On(size_t(pixels[1]), size_t(pixels[2]), Overhang::kFails);
    if (!is_gated_) return convolution;
    const Tensor gate = ImageAt(context, kGate);
    convolution.gate_stride = ImageSlice::Of(gate).batch_stride;
    if (gate.shape != Shape{gate.shape[0], 1, 1, int64_t(channels)}) {
      Fail("the gate has the shape " + Describe(gate.shape));
    }
    convolution.gate = static_cast<const float*>(gate.data);
    convolution.batches = size_t(Operands::Broadcast({pixels[0]}, {gate.shape[0]}).shape[0]);
    return convolution;
  }

  const InstructionSet& set_;
  PackFilters pack_;
  Window window_;
  Activation activation_;
  size_t groups_;
  size_t filter_count_ = 0, group_channels_ = 0;
  bool is_gated_, adds_residual_, activates_sum_, has_slopes_, is_glu_, allows_winograd_;
  ChannelRange residual_range_;
  std::vector<Source> sources_;
  ConvLimits limits_;
  std::optional<Prepared> prepared_;  // Empty if a run can override the weights.
};

}  // namespace

OpDefinition ConvolutionOp(PackFilters pack) {
  const auto types = [pack](const Attributes& attributes) {
    Signature signature = Float32Signature(kFirstImage + ReadImageCount(attributes), 1);
    if (!pack) {
      signature.inputs[kWeights] =
          InputTypeAmong(attributes, kWeights, {Type::kFloat32, Type::kFloat16});
    }
    return signature;
  };
  return {.schema = pack ? Float32Schema()
                         : VariadicSchema({Type::kFloat32, Type::kFloat16}, Type::kFloat32),
          .node_types = types,
          .in_place = pack ? std::vector<InPlace>{} : std::vector<InPlace>{{kResidual, 0}},
          .create = Creator<ConvolutionKernel>(pack)};
}

}  // namespace glufuse
