// A causal depthwise convolution along a sequence, whose last inputs are kept as a state.
#include "activation/attributes.h"
#include "conv/convolvers.h"
#include "conv/family.h"
#include "host/workers.h"

namespace glufuse {
namespace {

enum CausalInput : size_t { kSequence, kPastState, kTapWeights, kTapBias, kCausalInputs };

// A task holds the state of this many channels, or this many tokens of one channel.
constexpr size_t kCausalRun = 256;
// With up to this many tokens, a call for each channel costs more than gathering the channels.
constexpr size_t kFewTokens = 16;

// A tensor of [batch, token, channel] or [batch, channel, token].
template <class Float>
struct Sequence {
  Sequence(Float* first, size_t tokens, size_t channels, bool is_channels_last)
      : data(first),
        batch_stride(tokens * channels),
        token_stride(is_channels_last ? channels : 1),
        channel_stride(is_channels_last ? 1 : tokens) {}
  Float& At(size_t batch, size_t token, size_t channel) const {
    return data[batch * batch_stride + token * token_stride + channel * channel_stride];
  }
  // These copy `count` channels of one token to and from a row.
  void Gather(size_t batch, size_t token, size_t first, size_t count, float* row) const {
    const float* from = &At(batch, token, first);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) row[i] = from[i * channel_stride];
  }
  void Scatter(const float* row, size_t batch, size_t token, size_t first, size_t count) const {
    float* to = &At(batch, token, first);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) to[i * channel_stride] = row[i];
  }

  Float* data;
  size_t batch_stride, token_stride, channel_stride;
};

struct CausalProblem {
  Sequence<const float> x, past;  // `past` has no data if the state starts as zeros.
  Sequence<float> y, present;
  const float *weights, *bias;  // [tap][channel], and [channel] or null
  size_t tokens;
};

class CausalConv : public Kernel {
 public:
  CausalConv(const Attributes& attributes, const InstructionSet& set)
      : kernels_(ConvKernelsFor(set)),
        plan_(attributes),
        activation_(ReadNamedActivation(attributes, /*has_value=*/false)),
        channels_(size_t(attributes.Int("channels", 1, kMaxTile))),
        taps_(size_t(attributes.Int("taps", 1, kMaxCausalState + 1))),
        dilation_(size_t(
            attributes.Int("dilation", 1, kMaxCausalState / std::max<size_t>(taps_ - 1, 1)))),
        state_length_((taps_ - 1) * dilation_),
        is_channels_last_(attributes.Int("channels_last", 0, 1)),
        is_state_channels_last_(attributes.Int("state_channels_last", 0, 1)),
        has_past_(attributes.Int("has_past", 0, 1)),
        is_biased_(attributes.Int("biased", 0, 1)) {}

  void Run(Context& context) const override {
    const Tensor x = context.Input(kSequence);
    if (x.shape.size() != 3) Fail("the input's shape " + Describe(x.shape) + " is not of rank 3");
    const int64_t batches = x.shape[0], channels = int64_t(channels_);
    const size_t tokens = size_t(x.shape[is_channels_last_ ? 1 : 2]);
    const auto shape_of = [&](size_t length, bool is_last) -> Shape {
      if (is_last) return {batches, int64_t(length), channels};
      return {batches, channels, int64_t(length)};
    };
    const Shape state = shape_of(state_length_, is_state_channels_last_);
    const float* input = FloatsOfShape(x, shape_of(tokens, is_channels_last_), "the input");
    const float* past =
        has_past_ ? FloatsOfShape(context.Input(kPastState), state, "the state") : nullptr;
    const float* weights =
        FloatsOfShape(context.Input(kTapWeights), {int64_t(taps_), channels}, "the weights");
    const float* bias =
        is_biased_ ? FloatsOfShape(context.Input(kTapBias), {channels}, "the bias") : nullptr;
    const CausalProblem problem = {
        {input, tokens, channels_, is_channels_last_},
        {past, state_length_, channels_, is_state_channels_last_},
        {static_cast<float*>(context.Output(x.shape)), tokens, channels_, is_channels_last_},
        {static_cast<float*>(context.Output(state, 1)), state_length_, channels_,
         is_state_channels_last_},
        weights,
        bias,
        tokens};
    // A channel belongs to one task, so the state may be updated in place.
    const size_t run = std::min(plan_.tile, kCausalRun), runs = CeilDiv(channels_, run);
    const size_t items = size_t(batches) * runs, cost = run * (tokens + state_length_);
    ForEachRange(context, items, Grain(items, cost, 1), [&](size_t begin, size_t end) {
      for (size_t item = begin; item < end; ++item) {
        const size_t batch = item / runs, first = item % runs * run,
                     count = std::min(run, channels_ - first);
        if (is_channels_last_ || tokens <= kFewTokens) {
          RunAcrossChannels(problem, batch, first, count);
          continue;
        }
        for (size_t channel = first; channel < first + count; ++channel)
          RunAlongTokens(problem, batch, channel);
      }
    });
  }

 private:
  TapSum TapsAt(const CausalProblem& problem, size_t channel) const {
    TapSum sum;
    sum.taps = taps_;
    sum.weights = problem.weights + channel;
    sum.weight_stride = channels_;
    sum.bias = problem.bias ? problem.bias + channel : nullptr;
    return sum;
  }

  // Each SIMD lane holds a channel.
  void RunAcrossChannels(const CausalProblem& problem, size_t batch, size_t first,
                         size_t count) const {
    // Channels that are not adjacent are gathered into rows behind the state, and scattered again.
    const bool are_adjacent = problem.x.channel_stride == 1;
    const size_t gathered = state_length_ + (are_adjacent ? 0 : problem.tokens);
    alignas(kCacheLine) float rows[kMaxCausalState + kFewTokens][kCausalRun], results[kCausalRun];
    for (size_t place = 0; place < gathered; ++place) {
      if (place >= state_length_) {
        problem.x.Gather(batch, place - state_length_, first, count, rows[place]);
      } else if (problem.past.data) {
        problem.past.Gather(batch, place, first, count, rows[place]);
      } else {
        std::fill_n(rows[place], count, 0.0f);
      }
    }
    // The places count through the state and on into the input.
    const auto row_at = [&](size_t place) {
      return place < gathered ? rows[place] : &problem.x.At(batch, place - state_length_, first);
    };
    TapSum sum = TapsAt(problem, first);
    sum.is_one_channel = false;
    sum.count = count;
    for (size_t token = 0; token < problem.tokens; ++token) {
      for (size_t tap = 0; tap < taps_; ++tap) sum.inputs[tap] = row_at(token + tap * dilation_);
      sum.out = are_adjacent ? &problem.y.At(batch, token, first) : results;
      kernels_.sum_taps(activation_, sum);
      if (!are_adjacent) problem.y.Scatter(results, batch, token, first, count);
    }
    for (size_t place = 0; place < state_length_; ++place)
      problem.present.Scatter(row_at(problem.tokens + place), batch, place, first, count);
  }

  // Each SIMD lane holds a token.
  void RunAlongTokens(const CausalProblem& problem, size_t batch, size_t channel) const {
    float line[kMaxCausalState + kCausalRun];
    for (size_t place = 0; place < state_length_; ++place)
      line[place] = problem.past.data ? problem.past.At(batch, place, channel) : 0;
    TapSum sum = TapsAt(problem, channel);
    sum.is_one_channel = true;
    for (size_t tap = 0; tap < taps_; ++tap) sum.inputs[tap] = line + tap * dilation_;
    for (size_t token = 0; token < problem.tokens; token += kCausalRun) {
      sum.count = std::min(kCausalRun, problem.tokens - token);
      sum.out = &problem.y.At(batch, token, channel);
      std::copy_n(&problem.x.At(batch, token, channel), sum.count, line + state_length_);
      kernels_.sum_taps(activation_, sum);
      for (size_t place = 0; place < state_length_; ++place) line[place] = line[sum.count + place];
    }
    for (size_t place = 0; place < state_length_; ++place)
      problem.present.At(batch, place, channel) = line[place];
  }

  const ConvKernels& kernels_;
  Plan plan_;
  Activation activation_;
  size_t channels_, taps_, dilation_, state_length_;
  bool is_channels_last_, is_state_channels_last_, has_past_, is_biased_;
};

}  // namespace

OpDefinition CausalConvOp() {
  const auto shape = [](const ShapeContext& node, size_t output) {
    return output == 0 ? SameShapeAsInput(node, output) : std::nullopt;
  };
  return {.schema = Float32Schema(),
          .node_types = [](const Attributes&) { return Float32Signature(kCausalInputs, 2); },
          .output_shape = shape,
          .in_place = {{kPastState, 1}},
          .create = Creator<CausalConv>()};
}

}  // namespace glufuse
