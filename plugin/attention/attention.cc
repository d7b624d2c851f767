// The Attention op, with or without a cache. Its inputs broadcast as in MatMul.
#include "attention/driver.h"
#include "attention/family.h"

namespace glufuse {
namespace {

enum Input : size_t { kQuery, kKey, kValue, kBias, kKeep, kMask, kPastKey, kPastValue };
// The values are those of the attribute `causal`.
enum Causal { kNotCausal, kAfterPast, kAtTheEnd };
constexpr size_t kMaxRank = 4;
// A node without a cache may have a mask of the tokens to compute in its place.
constexpr size_t kKept = kPastKey;

Shape ReadAxes(const Attributes& attributes, const std::string& name) {
  const Shape axes = attributes.FindInts(name).value_or(Shape{});
  const int64_t ordered[kMaxRank] = {0, 1, 2, 3};
  const int64_t last = int64_t(axes.size()) - 1;
  // If the channels come first, the kernels rely on one position's channels being adjacent.
  const bool is_valid =
      axes.size() >= 2 && axes.size() <= kMaxRank &&
      std::is_permutation(axes.begin(), axes.end(), ordered) &&
      (axes.back() == last || (axes.back() == last - 1 && axes.end()[-2] == last));
  if (!is_valid) {
    Fail("attribute '" + name + "' must order 2 to 4 axes, and keep the last or swap the last two");
  }
  return axes;
}

// How the last axis of an input is split into heads. With 0 heads it is not split.
struct Split {
  int64_t heads, head_dim;
};

Split ReadSplit(const Attributes& attributes, const std::string& name, size_t rank) {
  const std::vector<double> sizes = attributes.Values(name, Type::kInt64, rank);
  const double heads = sizes[rank - 2], head_dim = sizes[rank - 1];
  if (std::min(heads, head_dim) < 0 || std::max(heads, head_dim) > kMaxTile) {
    Fail("attribute '" + name + "' is out of range");
  }
  return {int64_t(heads), int64_t(head_dim)};
}

size_t Broadcast(std::initializer_list<size_t> sizes, const char* what) {
  size_t result = 1;
  for (const size_t size : sizes) {
    if (size != 1 && result != 1 && size != result) {
      Fail(std::string("the inputs' ") + what + " are " + std::to_string(result) + " and " +
           std::to_string(size) + ", which do not broadcast");
    }
    if (size != 1) result = size;
  }
  return result;
}

class Attention : public Kernel {
 public:
  Attention(const Attributes& attributes, const InstructionSet& set)
      : driver_(attributes, set),
        has_cache_(attributes.Int("has_cache", 0, 1)),
        takes_kept_(attributes.Flag("takes_kept")),
        axes_{ReadAxes(attributes, "query_axes"), ReadAxes(attributes, "key_axes"),
              ReadAxes(attributes, "value_axes")},
        output_axes_(ReadAxes(attributes, "output_axes")),
        rank_(output_axes_.size()),
        repeats_(size_t(attributes.Int("repeats", 0, kMaxTile))),
        causal_(Causal(attributes.Int("causal", 0, kAtTheEnd))),
        merges_heads_(attributes.Int("merges_heads", 0, 1)),
        split_{ReadSplit(attributes, "query_shape", rank_),
               ReadSplit(attributes, "key_shape", rank_),
               ReadSplit(attributes, "value_shape", rank_)},
        has_mask_{attributes.Int("has_bias", 0, 1) == 1, attributes.Int("has_keep", 0, 1) == 1,
                  attributes.Int("has_mask", 0, 1) == 1} {
    for (const Shape& axes : axes_) {
      if (axes.size() != rank_) Fail("the attributes of the axes differ in length");
    }
    const auto has_channels_first = [&](const Shape& axes) {
      return size_t(axes.back()) + 1 != rank_;
    };
    const bool is_output_swapped = has_channels_first(output_axes_);
    if (is_output_swapped && output_axes_.back() != int64_t(rank_) - 2) {
      Fail("attribute 'output_axes' must end in head_dim or in the positions");
    }
    if (has_cache_ && std::any_of(axes_, axes_ + 3, has_channels_first)) {
      Fail("a node with a cache needs head_dim to be the last axis");
    }
    if (takes_kept_ && is_output_swapped) Fail("a node that skips tokens needs head_dim last");
    if (rank_ == 2 && repeats_ > 1) Fail("tensors of rank 2 have no heads to repeat");
    settings_.scale = attributes.Scalar("scale");
    settings_.softcap = attributes.Int("is_capped", 0, 1) ? attributes.Scalar("softcap") : 0;
    settings_.fill = attributes.Scalar("fill");
    settings_.guard = Guard(attributes.Int("guard", 0, int(Guard::kHiddenKeys)));
    if (settings_.guard == Guard::kHiddenKeys && !has_mask_[kKeep - kBias]) {
      Fail("this guard needs a boolean mask");
    }
    if (attributes.Flag("scales_bias")) settings_.bias_scale = attributes.Scalar("bias_scale");
    if (!(settings_.bias_scale > 0)) Fail("attribute 'bias_scale' must be positive");
    if (takes_kept_ && has_cache_) Fail("a node with a cache cannot skip tokens");
  }

  void Run(Context& context) const override {
    AttentionProblem problem = settings_;
    problem.query = Read(context, kQuery);
    problem.key = Read(context, kKey);
    problem.value = Read(context, kValue);
    problem.bias = ReadMask(context, kBias);
    problem.keep = ReadMask(context, kKeep);
    problem.mask = ReadMask(context, kMask);
    Cache caches[2];
    if (has_cache_) {
      caches[0] = Append(context, kPastKey, problem.key);
      caches[1] = Append(context, kPastValue, problem.value);
      problem.key = caches[0].present;
      problem.value = caches[1].present;
    }
    if (problem.query.head_dim != problem.key.head_dim)
      Fail("the queries and keys differ in head_dim");
    if (!problem.key.head_dim || !problem.value.head_dim) Fail("head_dim is 0");
    ResolveSizes(context, problem);
    Visibility& visibility = problem.visibility;
    visibility.is_causal = causal_ != kNotCausal;
    visibility.adds_lowest = causal_ == kAtTheEnd;
    const bool sees_all = visibility.queries == 1 && caches[0].past_length > 0;
    if (causal_ == kAfterPast && !sees_all) visibility.first_position = caches[0].past_length;
    const std::vector<Span> kept = takes_kept_ ? ReadKept(context, problem) : std::vector<Span>{};
    if (!kept.empty()) visibility.kept = kept.data();
    driver_.Run(context, problem, has_cache_ ? &caches : nullptr);
  }

 private:
  HeadsView Read(Context& context, Input index) const {
    Tensor tensor = context.Input(index);
    if (const Split split = index <= kValue ? split_[index] : Split{}; split.heads) {
      if (tensor.shape.empty() || tensor.shape.back() != split.heads * split.head_dim) {
        Fail("the shape " + Describe(tensor.shape) + " does not end in its heads' width");
      }
      tensor.shape.back() = split.heads;
      tensor.shape.push_back(split.head_dim);
    }
    if (tensor.shape.size() != rank_) {
      Fail("input " + std::to_string(index) + " has the shape " + Describe(tensor.shape) +
           ", but needs rank " + std::to_string(rank_));
    }
    if (index > kValue) return ViewOf(tensor.type, tensor.data, tensor.shape);
    return ViewOf(tensor.type, tensor.data, tensor.shape, axes_[index]);
  }

  HeadsView ReadMask(Context& context, Input index) const {
    if (!has_mask_[index - kBias]) return {};
    const Tensor tensor = context.Input(index);
    if (tensor.shape.size() > rank_) {
      Fail("a mask of the shape " + Describe(tensor.shape) + " has more axes than the scores");
    }
    return ViewOf(tensor.type, tensor.data, tensor.shape);
  }

  // Returns each sequence's span from its first kept token to its last, or nothing if all the spans
  // are whole.
  static std::vector<Span> ReadKept(Context& context, const AttentionProblem& problem) {
    const Tensor mask = context.Input(kKept);
    if (mask.shape.empty()) return {};
    const size_t batches = problem.result.batches, tokens = problem.visibility.queries;
    const float* kept = FloatsOfShape(mask, {int64_t(batches), int64_t(tokens)}, "kept");
    if (problem.visibility.keys != tokens) Fail("only self-attention can skip tokens");
    std::vector<Span> spans;
    bool skips = false;
    for (size_t batch = 0; tokens && batch < batches; ++batch, kept += tokens) {
      Span span{0, tokens};
      while (span.end > 0 && kept[span.end - 1] == 0) --span.end;
      while (span.begin < span.end && kept[span.begin] == 0) ++span.begin;
      skips |= span.end - span.begin < tokens;
      spans.push_back(span);
    }
    return skips ? spans : std::vector<Span>{};
  }

  Shape ShapeOf(size_t batches, size_t heads, size_t positions, size_t head_dim) const {
    const int64_t sizes[] = {int64_t(batches), int64_t(heads), int64_t(positions),
                             int64_t(head_dim)};
    return Shape(std::end(sizes) - rank_, std::end(sizes));
  }

  Cache Append(Context& context, Input index, const HeadsView& appended) const {
    const HeadsView past = Read(context, index);
    // As in ONNX Runtime's Concat, the other sizes of an empty side do not count.
    const HeadsView& like = past.positions ? past : appended;
    const bool is_alike = like.batches == appended.batches && like.heads == appended.heads &&
                          like.head_dim == appended.head_dim;
    if (appended.positions && !is_alike) {
      Fail("the cache in input " + std::to_string(index) + " does not match what is appended");
    }
    const Shape shape =
        ShapeOf(like.batches, like.heads, past.positions + appended.positions, like.head_dim);
    void* present = context.Output(shape, 1 + index - kPastKey);
    return {past, appended, ViewOf(past.type, present, shape), past.positions};
  }

  // Works out the sizes of the scores, and allocates the output.
  void ResolveSizes(Context& context, AttentionProblem& problem) const {
    const HeadsView &q = problem.query, &k = problem.key, &v = problem.value;
    const HeadsView &bias = problem.bias, &keep = problem.keep, &mask = problem.mask;
    const size_t repeats =
        repeats_ ? repeats_ : std::max<size_t>(k.heads ? q.heads / k.heads : 1, 1);
    if (std::max(k.heads, v.heads) > SIZE_MAX / 2 / repeats) Fail("there are too many heads");
    const size_t batches = Broadcast(
        {q.batches, k.batches, v.batches, bias.batches, keep.batches, mask.batches}, "batches");
    const size_t heads = Broadcast(
        {q.heads, k.heads * repeats, v.heads * repeats, bias.heads, keep.heads, mask.heads},
        "heads");
    const size_t queries =
        Broadcast({q.positions, bias.positions, keep.positions, mask.positions}, "queries");
    problem.visibility.queries = queries;
    problem.visibility.keys =
        Broadcast({k.positions, v.positions, bias.head_dim, keep.head_dim, mask.head_dim}, "keys");

    const Shape ordered = ShapeOf(batches, heads, queries, v.head_dim);
    Shape shape(rank_), back(rank_);
    for (size_t axis = 0; axis < rank_; ++axis) {
      shape[axis] = ordered[size_t(output_axes_[axis])];
      back[size_t(output_axes_[axis])] = int64_t(axis);
    }
    Shape merged = shape;
    if (merges_heads_) {
      merged.pop_back();
      if (__builtin_mul_overflow(merged.back(), shape.back(), &merged.back())) {
        Fail("there are too many heads");
      }
    }
    problem.result = ViewOf(q.type, context.Output(merged), shape, back);
  }

  AttentionDriver driver_;
  bool has_cache_, takes_kept_;
  Shape axes_[3], output_axes_;
  size_t rank_;
  // How many query heads share a key head. 0 means as many as the queries need.
  size_t repeats_;
  Causal causal_;
  bool merges_heads_;
  Split split_[3];
  bool has_mask_[3];
  AttentionProblem settings_;
};

Signature TypesWithCaches(size_t caches, Type cache_type) {
  constexpr Type kFloat = Type::kFloat32;
  Signature types = {{kFloat, kFloat, kFloat, kFloat, Type::kBool, kFloat}, {kFloat}};
  types.inputs.insert(types.inputs.end(), caches, cache_type);
  types.outputs.insert(types.outputs.end(), caches, cache_type);
  return types;
}

Signature AttentionTypes(const Attributes& attributes) {
  Signature types =
      TypesWithCaches(attributes.Int("has_cache", 0, 1) ? 2 : 0,
                      InputTypeAmong(attributes, kPastKey, {Type::kFloat32, Type::kFloat16}));
  if (attributes.Flag("takes_kept")) types.inputs.push_back(Type::kFloat32);
  return types;
}

}  // namespace

// The inputs before the cache are declared one by one. That costs more than VariadicSchema, but
// lets the runtime infer the type of the present from that of the past.
OpDefinition AttentionOp() {
  const Schema schema = {
      .signatures = {TypesWithCaches(1, Type::kFloat32), TypesWithCaches(1, Type::kFloat16)},
      .inputs = Variadic::kSameType,
      .outputs = Variadic::kSameType,
  };
  return {.schema = schema, .node_types = AttentionTypes, .create = Creator<Attention>()};
}

}  // namespace glufuse
