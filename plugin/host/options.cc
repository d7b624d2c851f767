#include "host/options.h"

namespace glufuse {
namespace {

enum class Test { kEquals, kDiffers, kContains };

struct Option {
  const char* name;
  Test test;
  const char* text;
  Effect effect;
};

constexpr char kQdq[] = "QDQSelectorActionTransformer";

// passes/glufuse/session_options.py has the same rows, and a test holds this table to that one.
// clang-format off
constexpr Option kOptions[] = {
    {"mlas.qnbit.force_fp32",                     Test::kEquals,   "1",    Effect::kFloatActivations},
    {"session.disable_prepacking",                Test::kEquals,   "1",    Effect::kFloatActivations},
    {"session.disable_quant_qdq",                 Test::kEquals,   "1",    Effect::kFloatBeforeDequantizer},
    {"session.qdq_matmulnbits_accuracy_level",    Test::kDiffers,  "4",    Effect::kFloatBeforeDequantizer},
    {"optimization.disable_specified_optimizers", Test::kContains, kQdq,   Effect::kFloatBeforeDequantizer},
    {"optimization.enable_gelu_approximation",    Test::kEquals,   "1",    Effect::kApproximateGelu},
    {"session.gqa_value_layout",                  Test::kEquals,   "BNHS", Effect::kTransposedValues},
};
// clang-format on

bool Applies(const Option& option, const std::string& value) {
  if (option.test == Test::kContains) return value.find(option.text) != std::string::npos;
  return (value == option.text) == (option.test == Test::kEquals);
}

}  // namespace

const char* FindOption(const Attributes& attributes, Effect effect) {
  for (const Option& option : kOptions) {
    if (option.effect != effect) continue;
    const std::optional<std::string> value = attributes.SessionOption(option.name);
    if (value && Applies(option, *value)) return option.name;
  }
  return nullptr;
}

void RejectOption(const Attributes& attributes, Effect effect) {
  if (const char* name = FindOption(attributes, effect)) {
    Fail(std::string("this node cannot follow the session option ") + name +
         "; drop the option, or open the model with glufuse.InferenceSession");
  }
}

}  // namespace glufuse
