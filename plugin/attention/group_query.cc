#include "attention/group_query.h"

#include <cmath>

#include "attention/sliding_cache.h"
#include "host/options.h"

namespace glufuse {
namespace {

class GroupQueryAttention : public Kernel {
 public:
  GroupQueryAttention(const GroupQueryForm& form, const Attributes& attributes,
                      const InstructionSet& set)
      : driver_(attributes, set),
        norm_kernels_(NormKernelsFor(set)),
        form_(form),
        heads_(attributes.Int("num_heads", 1, kMaxTile)),
        kv_heads_(attributes.Int("kv_num_heads", 1, kMaxTile)),
        window_(attributes.Int("local_window_size", form.has_sliding_cache ? 1 : -1, INT32_MAX)),
        interleaved_(attributes.Int("rotary_interleaved", 0, 1)),
        scale_(attributes.Finite("scale")),
        softcap_(attributes.Finite("softcap")),
        zero_sinks_(form.is_smooth ? size_t(heads_) : 0) {
    if (heads_ % kv_heads_) Fail("num_heads is no multiple of kv_num_heads");
    if (window_ == 0) Fail("attribute 'local_window_size' is 0");
    RejectOption(attributes, Effect::kTransposedValues);
    if (form.query_norm) {
      epsilons_[0] = attributes.Scalar("q_norm_epsilon");
      epsilons_[1] = attributes.Scalar("k_norm_epsilon");
    }
  }

  void Run(Context& context) const override {
    AttentionProblem problem;
    Cache caches[2];
    ReadHeads(context, problem.query, caches);
    const HeadsView& query = problem.query;
    const int64_t batches = int64_t(query.batches), head_dim = int64_t(query.head_dim);
    const Tensor past_key = context.Input(form_.past_key);
    const int64_t held = past_key.shape.size() == 4 ? past_key.shape[2] : 0;
    const int64_t total = ReadTotal(context);
    const bool is_prompt = total == int64_t(query.positions);
    const size_t appended = caches[0].appended.positions;
    problem.visibility = ReadVisibility(context, query, appended, held, total);
    std::vector<int64_t> first_positions;
    if (form_.cosines) {
      problem.query_transform = caches[0].transform =
          ReadRotation(context, problem, total, first_positions);
    }
    if (form_.query_norm) {
      ReadNorm(context, 0, head_dim, problem.query_transform);
      ReadNorm(context, 1, head_dim, caches[0].transform);
    }
    if (form_.bias) problem.bias = ReadBias(context, problem, total);
    if (form_.is_smooth) problem.sinks = zero_sinks_.data();
    if (form_.sinks)
      problem.sinks = FloatsOfShape(context.Input(*form_.sinks), {heads_}, "head_sink");

    const Shape shape = {batches, kv_heads_, form_.has_sliding_cache ? held : std::max(total, held),
                         head_dim};
    for (const size_t i : {0, 1}) {
      const Tensor past = i == 0 ? past_key : context.Input(form_.past_key + 1);
      RequireShape(past, {batches, kv_heads_, held, head_dim}, "the cache");
      caches[i].past = ViewOf(past.type, past.data, past.shape);
      caches[i].present = ViewOf(past.type, context.Output(shape, 1 + i), shape);
      caches[i].last_keys = is_prompt && appended ? nullptr : problem.visibility.last_keys;
    }
    problem.key = caches[0].present;
    problem.value = caches[1].present;
    const Tensor result{
        query.type, {batches, int64_t(query.positions), heads_ * head_dim}, nullptr};
    problem.result =
        Split({result.type, result.shape, context.Output(result.shape)}, 0, heads_, head_dim);
    problem.scale = scale_ != 0 ? scale_ : 1 / std::sqrt(float(head_dim));
    problem.softcap = softcap_;
    problem.guard = Guard::kHiddenRows;
    problem.bias_hides_rows = context.conventions().lowest_scores_give_zeros && total > 1 &&
                              !problem.visibility.window_stops_at_length;
    if (form_.has_sliding_cache) return AttendWithSlidingCache(context, driver_, problem, caches);
    driver_.Run(context, problem, &caches);
  }

 private:
  // Views `count` heads, from head `first` on, of a tensor [batch, position, heads * head_dim].
  static HeadsView Split(const Tensor& tensor, int64_t first, int64_t count, int64_t head_dim) {
    const Shape& shape = tensor.shape;
    HeadsView heads = ViewOf(tensor.type, tensor.data,
                             {shape[0], shape[1], shape[2] / head_dim, head_dim}, {0, 2, 1, 3});
    if (heads.data) heads.data += size_t(first) * heads.head_stride;
    heads.heads = size_t(count);
    return heads;
  }

  void ReadHeads(Context& context, HeadsView& query, Cache (&caches)[2]) const {
    const Tensor first = context.Input(0);
    const int64_t heads = heads_ + (form_.key ? 0 : 2 * kv_heads_);
    if (first.shape.size() != 3 || first.shape[2] == 0 || first.shape[2] % heads) {
      Fail("the queries' shape " + Describe(first.shape) + " does not hold " +
           std::to_string(heads) + " heads");
    }
    const int64_t head_dim = first.shape[2] / heads;
    query = Split(first, 0, heads_, head_dim);
    int64_t length = first.shape[1];
    for (const int64_t i : {0, 1}) {
      if (!form_.key) {
        caches[i].appended = Split(first, heads_ + i * kv_heads_, kv_heads_, head_dim);
        continue;
      }
      const Tensor appended = context.Input(*form_.key + size_t(i));
      // A layer that shares another's cache appends nothing.
      if (i == 0 && appended.shape.size() == 3 && appended.shape[1] == 0) length = 0;
      RequireShape(appended, {first.shape[0], length, kv_heads_ * head_dim}, "the keys or values");
      caches[i].appended = Split(appended, 0, kv_heads_, head_dim);
    }
  }

  int64_t ReadTotal(Context& context) const {
    const Tensor total = context.Input(form_.seqlens_k + 1);
    if (ElementCount(total.shape) != 1 || *static_cast<const int32_t*>(total.data) < 1) {
      Fail("total_sequence_length must be one positive number");
    }
    return *static_cast<const int32_t*>(total.data);
  }

  const int32_t* ReadLastKeys(Context& context, size_t batches) const {
    const Tensor last_keys = context.Input(form_.seqlens_k);
    if (ElementCount(last_keys.shape) != batches) {
      Fail("the shape of seqlens_k is " + Describe(last_keys.shape) + ", for a batch of " +
           std::to_string(batches));
    }
    return static_cast<const int32_t*>(last_keys.data);
  }

  // The pasts hold `held` positions, and each batch entry appends `appended`.
  Visibility ReadVisibility(Context& context, const HeadsView& query, size_t appended, int64_t held,
                            int64_t total) const {
    const int64_t tokens = int64_t(query.positions), capacity = std::max(total, held);
    const bool is_prompt = total == tokens && !form_.has_sliding_cache;
    int64_t max = is_prompt && appended ? capacity : std::min(capacity, held + int64_t(appended));
    if (form_.has_sliding_cache) {
      if (held < window_) {
        Fail("a sliding cache must have room for the window of " + std::to_string(window_) +
             ", but has " + std::to_string(held));
      }
      if (!tokens || appended != query.positions)
        Fail("a sliding cache needs a new key for each query");
      max = INT32_MAX;
    }
    const int64_t min = is_prompt ? 1 : std::max<int64_t>(1, tokens);
    Visibility visibility = {query.positions, 0, ReadLastKeys(context, query.batches), true};
    for (size_t batch = 0; batch < query.batches; ++batch) {
      const int64_t length = int64_t(visibility.last_keys[batch]) + 1;
      if (length < min || length > max) {
        Fail("seqlens_k gives a length of " + std::to_string(length) + ", but the cache allows " +
             std::to_string(min) + " to " + std::to_string(max));
      }
      visibility.keys = std::max(visibility.keys, size_t(length));
    }
    if (is_prompt) visibility.first_position = 0;
    const bool sees_one_more =
        context.conventions().windows_exclude_the_query && !form_.has_sliding_cache;
    if (window_ > 0) visibility.window = size_t(window_) + sees_one_more;
    // ONNX Runtime has two kernels for this op, which differ in the rows that are padding. This
    // follows the one that it would choose.
    visibility.window_stops_at_length =
        softcap_ > 0 || query.type != Type::kFloat32 || form_.sinks || form_.is_smooth;
    return visibility;
  }

  // The positions may be stored in `first_positions`.
  HeadTransform ReadRotation(Context& context, const AttentionProblem& problem, int64_t total,
                             std::vector<int64_t>& first_positions) const {
    const size_t batches = problem.query.batches, tokens = problem.query.positions;
    const bool is_prompt = size_t(total) == tokens;
    HeadTransform transform;
    size_t rows = size_t(total);
    if (form_.position_ids) {
      const Tensor ids = context.Input(*form_.position_ids);
      if (ids.shape.size() != 2 || size_t(ids.shape[0]) != batches ||
          size_t(ids.shape[1]) < tokens) {
        Fail("position_ids of the shape " + Describe(ids.shape) + " do not cover the queries");
      }
      // In a first prompt, ONNX Runtime counts up from the very first id.
      transform.positions = {static_cast<const int64_t*>(ids.data), is_prompt ? 0 : tokens,
                             is_prompt};
    } else {
      for (size_t batch = 0; batch < batches; ++batch)
        first_positions.push_back(is_prompt ? 0 : problem.visibility.Position(batch, 0));
      transform.positions = {first_positions.data(), 1, true};
    }
    for (size_t i = 0; i < batches * tokens; ++i) {
      const size_t position = transform.positions.Of(i / tokens, i % tokens);
      if (position >= INT32_MAX) Fail("position_ids holds " + std::to_string(int64_t(position)));
      rows = std::max(rows, position + 1);
    }
    const Tensor cosines = context.Input(*form_.cosines), sines = context.Input(*form_.cosines + 1);
    for (const Shape& shape : {cosines.shape, sines.shape}) {
      if (shape.size() != 2 || size_t(shape[0]) < rows ||
          size_t(shape[1]) > problem.query.head_dim / 2 || shape[1] != cosines.shape[1]) {
        Fail("a rotary table of the shape " + Describe(shape) + " does not fit " +
             std::to_string(rows) + " positions and heads of " +
             std::to_string(problem.query.head_dim));
      }
    }
    transform.table = {cosines.data, sines.data, size_t(cosines.shape[1]), interleaved_};
    return transform;
  }

  // `index` is 0 for the queries and 1 for the keys.
  void ReadNorm(Context& context, size_t index, int64_t head_dim, HeadTransform& transform) const {
    if (size_t(head_dim) > kMaxNormalizedHeadDim) Fail("the heads are too deep to be normalized");
    transform.norm_weights =
        FloatsOfShape(context.Input(*form_.query_norm + index), {head_dim}, "a norm's weights");
    transform.epsilon = epsilons_[index];
    transform.norm_kernels = &norm_kernels_;
  }

  HeadsView ReadBias(Context& context, const AttentionProblem& problem, int64_t total) const {
    const Tensor bias = context.Input(*form_.bias);
    const HeadsView& query = problem.query;
    Shape shape = {int64_t(query.batches), heads_, int64_t(query.positions),
                   std::max(total, int64_t(problem.visibility.keys))};
    for (size_t axis = 0; axis < 2 && axis < bias.shape.size(); ++axis) {
      if (bias.shape[axis] == 1) shape[axis] = 1;
    }
    return ViewOf(Type::kFloat32, FloatsOfShape(bias, shape, "attention_bias"), shape);
  }

  AttentionDriver driver_;
  const NormKernels& norm_kernels_;
  GroupQueryForm form_;
  int64_t heads_, kv_heads_, window_;
  bool interleaved_;
  float scale_, softcap_, epsilons_[2] = {};
  std::vector<float> zero_sinks_;  // A smooth softmax has a sink of zero in each head.
};

constexpr size_t kPastKeyInput = 1;

// Reads which of the optional inputs a node has, and appends the type of each input to `types`.
GroupQueryForm ReadGroupQueryForm(const Attributes& attributes, std::vector<Type>& types) {
  const Type type = InputTypeAmong(attributes, 0, {Type::kFloat32, Type::kFloat16});
  types = {type, type, type, Type::kInt32, Type::kInt32};
  const auto next_if = [&](const char* flag, bool is_allowed,
                           std::initializer_list<Type> more) -> std::optional<size_t> {
    if (!attributes.Int(flag, 0, is_allowed)) return {};
    types.insert(types.end(), more);
    return types.size() - more.size();
  };
  GroupQueryForm form = {.past_key = kPastKeyInput, .seqlens_k = kPastKeyInput + 2};
  form.key = next_if("has_key", true, {type, type});
  form.cosines = next_if("has_cos_cache", true, {type, type});
  form.position_ids = next_if("has_position_ids", true, {Type::kInt64});
  form.bias = next_if("has_attention_bias", true, {Type::kFloat32});
  form.sinks = next_if("has_head_sink", true, {Type::kFloat32});
  form.query_norm = next_if("has_q_norm_weight", type == Type::kFloat32, {type, type});
  form.has_sliding_cache = attributes.Int("sliding_window_cache", 0, 1);
  form.is_smooth = attributes.Int("smooth_softmax", 0, 1);
  return form;
}

}  // namespace

std::unique_ptr<Kernel> CreateGroupQuery(const GroupQueryForm& form, const Attributes& attributes,
                                         const InstructionSet& set) {
  return std::make_unique<GroupQueryAttention>(form, attributes, set);
}

OpDefinition GroupQueryOp() {
  // ONNX Runtime infers the outputs' type only from inputs that are not variadic. The integer
  // signatures just let those types through.
  Schema schema{{}, Variadic::kMixedTypes, Variadic::kSameType};
  for (const Type type : {Type::kFloat32, Type::kInt32, Type::kInt64}) {
    schema.signatures.push_back({{Type::kFloat32, type}, {Type::kFloat32}});
  }
  schema.signatures.push_back({{Type::kFloat16, Type::kFloat16}, {Type::kFloat16}});
  const auto node_types = [](const Attributes& attributes) {
    Signature types;
    ReadGroupQueryForm(attributes, types.inputs);
    types.outputs.assign(3, types.inputs[0]);
    return types;
  };
  const auto create = [](const Attributes& attributes, const InstructionSet& set) {
    std::vector<Type> types;
    return CreateGroupQuery(ReadGroupQueryForm(attributes, types), attributes, set);
  };
  return {.schema = schema,
          .node_types = node_types,
          .in_place = {{kPastKeyInput, 1}, {kPastKeyInput + 1, 2}},
          .create = create};
}

}  // namespace glufuse
