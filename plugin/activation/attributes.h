// Reads a node's activation. Every family with an activation in its epilogue uses this.
#pragma once

#include "host/options.h"
#include "kernels/activations.h"

namespace glufuse {

// Reads the parameters of this kind of activation.
inline Activation ReadActivation(ActivationKind kind, const Attributes& attributes) {
  const ActivationInfo& info = kActivations[size_t(kind)];
  if (info.is_exact_gelu) RejectOption(attributes, Effect::kApproximateGelu);
  Activation activation{kind};
  for (size_t i = 0; i < kMaxActivationParams && info.parameters[i]; ++i) {
    const char* name = info.parameters[i];
    activation.params[i] =
        info.has_float_attributes ? attributes.Finite(name) : attributes.Scalar(name);
  }
  return activation;
}

// Reads the activation that the attribute `activation` names. `has_value` says whether the node
// multiplies it by a value, as a GLU does.
inline Activation ReadNamedActivation(const Attributes& attributes, bool has_value) {
  std::vector<std::string> names;
  for (const ActivationInfo& info : kActivations) names.push_back(info.name);
  const size_t row = attributes.OneOf("activation", names);
  if (kActivations[row].needs_value && !has_value) {
    Fail("attribute 'activation' is " + names[row] + ", which only a gated op can have");
  }
  return ReadActivation(ActivationKind(row), attributes);
}

}  // namespace glufuse
