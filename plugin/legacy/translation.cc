#include "legacy/translation.h"

namespace glufuse {
namespace {

std::string StoredName(const Translation& translation, const std::string& name) {
  const auto found = translation.renamed_ints.find(name);
  return found == translation.renamed_ints.end() ? name : found->second;
}

template <class Node>
std::optional<int64_t> FindTranslatedInt(const Translation& translation, const Node& stored,
                                         const std::string& name) {
  const auto found = translation.ints.find(name);
  if (found != translation.ints.end()) return found->second;
  return stored.FindInt(StoredName(translation, name));
}

class TranslatedAttributes final : public Attributes {
 public:
  TranslatedAttributes(const Translation& translation, const Attributes& stored)
      : translation_(translation), stored_(stored) {}

  // The stored node does the checking, so that an error names the attribute as the model has it.
  int64_t Int(const std::string& name, int64_t min, int64_t max) const override {
    if (translation_.ints.count(name)) return Attributes::Int(name, min, max);
    if (!translation_.tensor_ints.count(name)) {
      return stored_.Int(StoredName(translation_, name), min, max);
    }
    const int64_t value = stored_.Choice(name, max);
    if (value < min) Fail("attribute '" + name + "' is out of range");
    return value;
  }

  std::optional<int64_t> FindInt(const std::string& name) const override {
    if (translation_.tensor_ints.count(name)) return stored_.Choice(name, INT32_MAX);
    return FindTranslatedInt(translation_, stored_, name);
  }

  std::optional<std::string> FindString(const std::string& name) const override {
    const std::vector<std::string>& codes = translation_.activation_codes;
    if (name == "activation" && !codes.empty()) {
      return codes[size_t(stored_.Choice(name, int64_t(codes.size()) - 1))];
    }
    const auto found = translation_.strings.find(name);
    return found == translation_.strings.end() ? stored_.FindString(name) : found->second;
  }

  std::optional<float> FindFloat(const std::string& name) const override {
    return stored_.FindFloat(name);
  }
  std::optional<Shape> FindInts(const std::string& name) const override {
    return stored_.FindInts(name);
  }
  std::optional<std::vector<double>> FindTensor(const std::string& name, Type type) const override {
    return stored_.FindTensor(name, type);
  }
  const std::vector<Type>& InputTypes() const override { return stored_.InputTypes(); }
  std::optional<Tensor> ConstantInput(size_t index) const override {
    return stored_.ConstantInput(index);
  }
  std::optional<std::string> SessionOption(const char* name) const override {
    return stored_.SessionOption(name);
  }

 private:
  const Translation& translation_;
  const Attributes& stored_;
};

class TranslatedShapeContext final : public ShapeContext {
 public:
  TranslatedShapeContext(const Translation& translation, const ShapeContext& stored)
      : translation_(translation), stored_(stored) {}

  SymbolicShape InputShape(size_t index) const override { return stored_.InputShape(index); }
  std::optional<int64_t> FindInt(const std::string& name) const override {
    return FindTranslatedInt(translation_, stored_, name);
  }

 private:
  const Translation& translation_;
  const ShapeContext& stored_;
};

}  // namespace

OpDefinition Translated(const OpDefinition& op, const Translation& translation) {
  const auto shared = std::make_shared<Translation>(translation);
  OpDefinition translated = op;
  translated.node_types = [shared, types = op.node_types](const Attributes& stored) {
    return types(TranslatedAttributes(*shared, stored));
  };
  translated.create = [shared, create = op.create](const Attributes& stored,
                                                   const InstructionSet& set) {
    return create(TranslatedAttributes(*shared, stored), set);
  };
  if (op.output_shape) {
    translated.output_shape = [shared, rule = op.output_shape](const ShapeContext& stored,
                                                               size_t output) {
      return rule(TranslatedShapeContext(*shared, stored), output);
    };
  }
  return translated;
}

}  // namespace glufuse
