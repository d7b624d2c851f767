// The session options under which the runtime's own ops give other results.
#pragma once

#include "host/host.h"

namespace glufuse {

enum class Effect {
  // Products with quantized weights keep their rows in float32, even at accuracy level 4.
  kFloatActivations,
  // Rows stay in float32 only where the weights came from a DequantizeLinear.
  kFloatBeforeDequantizer,
  kApproximateGelu,  // GELU is computed with tanh instead of erf.
  // The value cache of GroupQueryAttention has its last two axes swapped.
  kTransposedValues,
};

// Returns the name of an option that has this effect in the node's session, or null.
const char* FindOption(const Attributes& attributes, Effect effect);

// Fails if the session has this effect. A kernel calls it for an effect that it cannot reproduce.
void RejectOption(const Attributes& attributes, Effect effect);

}  // namespace glufuse
