// ONNX Runtime's LinearAttention, optionally with the LinearAttentionGate before it.
#include <cmath>

#include "host/registry.h"
#include "host/workers.h"
#include "linear_attention/chunk.h"

namespace glufuse {
namespace {

// The inputs are the queries, keys and values, the state or a placeholder for it, and then those of
// the gates that the node has.
struct RecurrenceInputs {
  explicit RecurrenceInputs(const Attributes& attributes) {
    const auto next_if = [&](bool is_there) {
      return is_there ? std::optional(count++) : std::nullopt;
    };
    enum Rule : size_t { kLinear, kGated, kDelta, kGatedDelta };
    const size_t rule =
        attributes.OneOf("update_rule", {"linear", "gated", "delta", "gated_delta"});
    has_past = attributes.Int("has_past", 0, 1);
    decay = next_if(rule == kGated || rule == kGatedDelta);
    beta = next_if(rule == kDelta || rule == kGatedDelta);
    const bool applies_gates = attributes.Int("applies_gates", 0, decay.has_value());
    decay_bias = next_if(applies_gates);
    decay_scale = next_if(applies_gates);
  }

  static constexpr size_t kPast = 3;
  size_t count = kPast + 1;
  bool has_past;
  std::optional<size_t> decay, beta, decay_bias, decay_scale;
};

// A tensor of [batch, token, width], without data if the node lacks it.
struct TokenRows {
  Strided<const float> From(size_t row, size_t column) const {
    return {data + row * width + column, width};
  }
  float At(size_t row, size_t column) const { return data[row * width + column]; }

  const float* data = nullptr;
  size_t width = 0;
};

struct Recurrence {
  size_t batches, tokens;
  HeadSizes sizes;
  TokenRows queries, keys, values, decays, betas;
  const float *past = nullptr, *decay_bias = nullptr, *decay_scale = nullptr;
  float *results, *present;
};

float Softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

class LinearAttention : public Kernel {
 public:
  LinearAttention(const Attributes& attributes, const InstructionSet& set)
      : kernels_(LinearAttentionKernelsFor(set)),
        plan_(attributes),
        inputs_(attributes),
        query_heads_(size_t(attributes.Int("q_num_heads", 1, kMaxHeads))),
        heads_(size_t(attributes.Int("kv_num_heads", 1, kMaxHeads))),
        scale_(attributes.Finite("scale")) {
    attributes.Int("tile", kChunkTokens, kChunkTokens);
    if (query_heads_ % heads_ && heads_ % query_heads_)
      Fail("q_num_heads and kv_num_heads do not fit together");
  }

  void Run(Context& context) const override {
    const Recurrence problem = Read(context);
    const HeadSizes& sizes = problem.sizes;
    plan_.RequireWorkspace(sizes.ScratchBytes());
    WorkerScratch workers(context, sizes.ScratchBytes());
    const size_t items = problem.batches * heads_;
    // Up to a few tokens, the time goes into reading and writing the state.
    const size_t cost = std::max<size_t>(problem.tokens, 4) * sizes.key_dim * sizes.value_dim / 16;
    ForEachRange(context, items, Grain(items, cost, 1), [&](size_t begin, size_t end) {
      workers.With([&](float* scratch) {
        for (size_t item = begin; item < end; ++item)
          RunHead(problem, item / heads_, item % heads_, scratch);
      });
    });
  }

 private:
  static constexpr int64_t kMaxHeads = 1 << 16;

  Recurrence Read(Context& context) const {
    const Shape shape = context.Input(0).shape;
    if (shape.size() != 3) Fail("the queries' shape " + Describe(shape) + " is not of rank 3");
    const auto read = [&](size_t index, const char* name) -> TokenRows {
      const Tensor tensor = context.Input(index);
      const int64_t width = tensor.shape.empty() ? 0 : tensor.shape.back();
      if (width < 1 || width > kMaxTile)
        Fail(std::string(name) + " have the shape " + Describe(tensor.shape));
      return {FloatsOfShape(tensor, {shape[0], shape[1], width}, name), size_t(width)};
    };
    Recurrence problem = {};
    problem.batches = size_t(shape[0]);
    problem.tokens = size_t(shape[1]);
    problem.queries = read(0, "the queries");
    problem.keys = read(1, "the keys");
    problem.values = read(2, "the values");
    const size_t key_dim = problem.queries.width / query_heads_,
                 value_dim = problem.values.width / heads_;
    if (problem.queries.width % query_heads_ || problem.values.width % heads_ ||
        problem.keys.width % key_dim || heads_ % (problem.keys.width / key_dim)) {
      Fail("the widths of the queries, keys and values do not fit the numbers of heads");
    }
    problem.sizes = {key_dim, value_dim, CeilDiv(query_heads_, heads_)};
    if (inputs_.decay) {
      problem.decays = read(*inputs_.decay, "the decays");
      if (problem.decays.width != heads_ && problem.decays.width != heads_ * key_dim) {
        Fail("the decays are neither one for each head nor one for each value of its key");
      }
    }
    if (inputs_.beta) {
      problem.betas = read(*inputs_.beta, "the betas");
      if (problem.betas.width != heads_ && problem.betas.width != 1)
        Fail("the betas are neither one for each head nor one for all");
    }
    if (inputs_.decay_bias) {
      const Shape one_each = {int64_t(problem.decays.width)};
      problem.decay_bias = FloatsOfShape(context.Input(*inputs_.decay_bias), one_each, "dt_bias");
      problem.decay_scale =
          FloatsOfShape(context.Input(*inputs_.decay_scale), one_each, "decay_scale");
    }
    const Shape state = {shape[0], int64_t(heads_), int64_t(key_dim), int64_t(value_dim)};
    if (inputs_.has_past)
      problem.past = FloatsOfShape(context.Input(RecurrenceInputs::kPast), state, "the state");
    problem.results = static_cast<float*>(context.Output(
        {shape[0], shape[1], int64_t(problem.sizes.queries * problem.values.width)}));
    problem.present = static_cast<float*>(context.Output(state, 1));
    return problem;
  }

  static float DecayAt(const Recurrence& problem, size_t row, size_t column) {
    const float value = problem.decays.At(row, column);
    if (!problem.decay_bias) return std::exp(value);
    return std::exp(problem.decay_scale[column] * Softplus(value + problem.decay_bias[column]));
  }

  static float BetaAt(const Recurrence& problem, size_t row, size_t head) {
    const float value = problem.betas.At(row, head % problem.betas.width);
    return problem.decay_bias ? 1 / (1 + std::exp(-value)) : value;
  }

  void RunHead(const Recurrence& problem, size_t batch, size_t head, float* scratch) const {
    const auto [key_dim, value_dim, queries] = problem.sizes;
    const size_t state_size = key_dim * value_dim, state = (batch * heads_ + head) * state_size;
    const size_t result_width = queries * problem.values.width;
    TokenChunk chunk;
    chunk.present = problem.present + state;
    chunk.past = problem.past ? problem.past + state : chunk.present;
    if (!problem.past) std::fill_n(chunk.present, state_size, 0.0f);
    chunk.scale = scale_ != 0 ? scale_ : 1 / std::sqrt(float(key_dim));
    chunk.is_delta = inputs_.beta.has_value();
    // Decays that differ within a head cannot be moved out of a chunk's products.
    const bool decays_by_key = problem.decays.width > heads_;
    for (size_t done = 0; done < problem.tokens; done += chunk.tokens) {
      const size_t row = batch * problem.tokens + done;
      chunk.tokens = decays_by_key ? 1 : std::min(kChunkTokens, problem.tokens - done);
      chunk.prefetches = done == 0;
      chunk.queries = problem.queries.From(row, head * query_heads_ / heads_ * key_dim);
      chunk.keys = problem.keys.From(row, head * (problem.keys.width / key_dim) / heads_ * key_dim);
      chunk.values = problem.values.From(row, head * value_dim);
      chunk.results = {problem.results + row * result_width + head * queries * value_dim,
                       result_width};
      for (size_t i = 0; i < chunk.tokens; ++i) {
        chunk.decays[i] = inputs_.decay && !decays_by_key ? DecayAt(problem, row + i, head) : 1;
        chunk.betas[i] = inputs_.beta ? BetaAt(problem, row + i, head) : 1;
      }
      if (decays_by_key) {
        for (size_t i = 0; i < key_dim; ++i) {
          const float decay = DecayAt(problem, row, head * key_dim + i);
          kernels_.multiply({{chunk.present + i * value_dim, 0},
                             {&decay, 0},
                             {chunk.past + i * value_dim, 0},
                             1,
                             value_dim,
                             1});
        }
        chunk.past = chunk.present;
      }
      RunChunk(kernels_, problem.sizes, chunk, scratch);
      chunk.past = chunk.present;
    }
    if (chunk.past != chunk.present) std::copy_n(chunk.past, state_size, chunk.present);
  }

  const LinearAttentionKernels& kernels_;
  Plan plan_;
  RecurrenceInputs inputs_;
  size_t query_heads_, heads_;
  float scale_;
};

}  // namespace

void RegisterLinearAttention(Registry& registry) {
  const auto types = [](const Attributes& attributes) {
    return Float32Signature(RecurrenceInputs(attributes).count, 2);
  };
  registry.AddPool("LinearAttention", 2,
                   {.schema = Float32Schema(),
                    .node_types = types,
                    .in_place = {{RecurrenceInputs::kPast, 1}},
                    .create = Creator<LinearAttention>()});
  registry.AddConstant("linear_attention_chunk", kChunkTokens);
}

}  // namespace glufuse
