// The gates. Each row gives a GLU, a packed GLU, and an activation of Linear and the MLPs.
#pragma once

#include "host/op.h"
#include "host/options.h"

namespace glufuse {

struct GateDefinition {
  const char* name;
  Gate gate;
  size_t scratch_per_element;  // of a 16-bit tile, in bytes, as the workspace model counts it
};

constexpr GateDefinition kGates[] = {
    {"SwiGLU", Gate::kSwish, 12},      {"ClampedSwiGLU", Gate::kClampedSwish, 12},
    {"ReGLU", Gate::kRelu, 12},        {"GeGLU", Gate::kGelu, 8},
    {"TanhGeGLU", Gate::kTanhGelu, 8},
};

inline Activation ReadActivation(Gate gate, const Attributes& attributes) {
  Activation activation;
  activation.gate = gate;
  if (gate == Gate::kGelu) RejectOption(attributes, Effect::kApproximateGelu);
  if (gate == Gate::kSwish || gate == Gate::kClampedSwish) {
    activation.alpha = attributes.Scalar("alpha");
  }
  if (gate == Gate::kClampedSwish) {
    activation.gate_max = attributes.Scalar("gate_max");
    activation.value_min = attributes.Scalar("value_min");
    activation.value_max = attributes.Scalar("value_max");
    activation.value_offset = attributes.Scalar("value_offset");
  }
  return activation;
}

// The one that attribute `activation` names. A clamped gate needs a value.
inline Activation ReadChosenActivation(const Attributes& attributes, bool has_value) {
  const double code = attributes.Values("activation", Type::kInt64, 1)[0];
  if (code == double(Gate::kNone)) return {};
  for (const GateDefinition& row : kGates) {
    const bool fits = has_value || row.gate != Gate::kClampedSwish;
    if (fits && code == double(row.gate)) return ReadActivation(row.gate, attributes);
  }
  Fail("attribute 'activation' names none that this op has");
}

}  // namespace glufuse
