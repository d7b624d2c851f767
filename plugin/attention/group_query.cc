// ONNX Runtime's GroupQueryAttention: causal attention on a cache in which each batch entry has its
// own length.
#include <cmath>

#include "attention/driver.h"
#include "attention/family.h"
#include "host/options.h"

namespace glufuse {
namespace {

struct Variant {
  size_t FirstLaterInput() const { return is_packed ? 1 : 3; }

  bool is_packed, is_rotary;
};

// The inputs that follow the queries, keys and values, or the one input that packs all three.
enum LaterInput : size_t { kKeyCache, kValueCache, kLastKeys, kTotalLength, kCosines, kSines };

float ReadFinite(const Attributes& attributes, const std::string& name) {
  const std::optional<float> value = attributes.FindFloat(name);
  if (!value || !std::isfinite(*value)) Fail("attribute '" + name + "' must be a finite float");
  return *value;
}

void RequireShape(const Tensor& tensor, const Shape& shape, const char* name) {
  if (tensor.shape == shape) return;
  Fail(std::string("the shape of ") + name + " is " + Describe(tensor.shape) + ", but must be " +
       Describe(shape));
}

class GroupQueryAttention : public Kernel {
 public:
  GroupQueryAttention(Variant variant, const Attributes& attributes, const InstructionSet& set)
      : driver_(attributes, set),
        variant_(variant),
        later_(variant.FirstLaterInput()),
        heads_(attributes.Int("num_heads", 1, kMaxTile)),
        kv_heads_(attributes.Int("kv_num_heads", 1, kMaxTile)),
        window_(attributes.Int("local_window_size", -1, INT32_MAX)),
        interleaved_(attributes.Int("rotary_interleaved", 0, 1)),
        scale_(ReadFinite(attributes, "scale")),
        softcap_(ReadFinite(attributes, "softcap")) {
    if (heads_ % kv_heads_) Fail("num_heads is no multiple of kv_num_heads");
    if (window_ == 0) Fail("attribute 'local_window_size' is 0");
    RejectOption(attributes, Effect::kTransposedValues);
  }

  void Run(Context& context) const override {
    AttentionProblem problem;
    Cache caches[2];
    ReadHeads(context, problem.query, caches);
    const HeadsView& query = problem.query;
    const int64_t batches = int64_t(query.batches), head_dim = int64_t(query.head_dim);
    const Tensor past_key = context.Input(later_ + kKeyCache);
    const int64_t held = past_key.shape.size() == 4 ? past_key.shape[2] : 0;
    const int64_t total = ReadTotal(context), capacity = std::max(total, held);
    const bool is_prompt = total == int64_t(query.positions);
    const size_t appended = caches[0].appended.positions;

    Visibility& visibility = problem.visibility;
    visibility = {query.positions, 0, ReadLastKeys(context, query.batches), true};
    for (size_t batch = 0; batch < query.batches; ++batch) {
      const int64_t length = int64_t(visibility.last_keys[batch]) + 1;
      const int64_t min = is_prompt ? 1 : std::max<int64_t>(1, int64_t(query.positions));
      const int64_t max =
          is_prompt && appended ? capacity : std::min(capacity, held + int64_t(appended));
      if (length < min || length > max) {
        Fail("seqlens_k gives a length of " + std::to_string(length) + ", but the cache allows " +
             std::to_string(min) + " to " + std::to_string(max));
      }
      visibility.keys = std::max(visibility.keys, size_t(length));
    }
    if (is_prompt) visibility.first_position = 0;
    if (window_ > 0)
      visibility.window = size_t(window_) + context.conventions().windows_exclude_the_query;
    // ONNX Runtime has two kernels for this op, which differ in the rows that are padding. This
    // follows the one that it would choose.
    visibility.window_stops_at_length = softcap_ > 0 || query.type != Type::kFloat32;
    if (variant_.is_rotary) {
      const size_t positions = std::max(size_t(total), is_prompt ? 0 : visibility.keys);
      problem.rotary = caches[0].rotary = ReadTable(context, positions, head_dim);
    }

    const Shape shape = {batches, kv_heads_, capacity, head_dim};
    for (const size_t i : {kKeyCache, kValueCache}) {
      const Tensor past = i == kKeyCache ? past_key : context.Input(later_ + i);
      RequireShape(past, {batches, kv_heads_, held, head_dim}, "the cache");
      caches[i].past = ViewOf(past.type, past.data, past.shape);
      caches[i].present = ViewOf(past.type, context.Output(shape, 1 + i), shape);
      caches[i].last_keys = is_prompt && appended ? nullptr : visibility.last_keys;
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
    const int64_t heads = heads_ + (variant_.is_packed ? 2 * kv_heads_ : 0);
    if (first.shape.size() != 3 || first.shape[2] == 0 || first.shape[2] % heads) {
      Fail("the queries' shape " + Describe(first.shape) + " does not hold " +
           std::to_string(heads) + " heads");
    }
    const int64_t head_dim = first.shape[2] / heads;
    query = Split(first, 0, heads_, head_dim);
    int64_t length = first.shape[1];
    for (const int64_t i : {0, 1}) {
      if (variant_.is_packed) {
        caches[i].appended = Split(first, heads_ + i * kv_heads_, kv_heads_, head_dim);
        continue;
      }
      const Tensor appended = context.Input(size_t(1 + i));
      // A layer that shares another's cache appends nothing.
      if (i == 0 && appended.shape.size() == 3 && appended.shape[1] == 0) length = 0;
      RequireShape(appended, {first.shape[0], length, kv_heads_ * head_dim}, "the keys or values");
      caches[i].appended = Split(appended, 0, kv_heads_, head_dim);
    }
  }

  int64_t ReadTotal(Context& context) const {
    const Tensor total = context.Input(later_ + kTotalLength);
    if (ElementCount(total.shape) != 1 || *static_cast<const int32_t*>(total.data) < 1) {
      Fail("total_sequence_length must be one positive number");
    }
    return *static_cast<const int32_t*>(total.data);
  }

  const int32_t* ReadLastKeys(Context& context, size_t batches) const {
    const Tensor last_keys = context.Input(later_ + kLastKeys);
    if (ElementCount(last_keys.shape) != batches) {
      Fail("the shape of seqlens_k is " + Describe(last_keys.shape) + ", for a batch of " +
           std::to_string(batches));
    }
    return static_cast<const int32_t*>(last_keys.data);
  }

  RotaryTable ReadTable(Context& context, size_t positions, int64_t head_dim) const {
    const Tensor cosines = context.Input(later_ + kCosines), sines = context.Input(later_ + kSines);
    for (const Shape& shape : {cosines.shape, sines.shape}) {
      if (shape.size() != 2 || size_t(shape[0]) < positions || shape[1] > head_dim / 2 ||
          shape[1] != cosines.shape[1]) {
        Fail("a rotary table of the shape " + Describe(shape) + " does not fit " +
             std::to_string(positions) + " positions and heads of " + std::to_string(head_dim));
      }
    }
    return {{cosines.data, sines.data, size_t(cosines.shape[1]), interleaved_}};
  }

  AttentionDriver driver_;
  Variant variant_;
  size_t later_;
  int64_t heads_, kv_heads_, window_;
  bool interleaved_;
  float scale_, softcap_;
};

}  // namespace

void AddGroupQueryOps(Registry& registry) {
  for (const Type type : {Type::kFloat32, Type::kFloat16}) {
    for (const Variant variant :
         {Variant{false, false}, {false, true}, {true, false}, {true, true}}) {
      std::string name = variant.is_packed ? "PackedGroupQueryAttention" : "GroupQueryAttention";
      name += variant.is_rotary ? "Rotary" : "";
      name += type == Type::kFloat16 ? "Half" : "";
      const size_t later = variant.FirstLaterInput();
      std::vector<Type> inputs(later + kLastKeys, type);
      inputs.insert(inputs.end(), 2, Type::kInt32);
      inputs.insert(inputs.end(), variant.is_rotary ? 2 : 0, type);
      const Signature types = {inputs, {type, type, type}};
      registry.Add(name, {.schema = VariadicSchema({type, Type::kInt32}, type),
                          .node_types = [=](const Attributes&) { return types; },
                          .in_place = {{later + kKeyCache, 1}, {later + kValueCache, 2}},
                          .create = Creator<GroupQueryAttention>(variant)});
    }
  }
}

}  // namespace glufuse
