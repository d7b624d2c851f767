// The session options under which the runtime's own ops give other results.
#pragma once

#include "host/host.h"

namespace glufuse {

enum class Effect {
  kFloatActivations,        // no product with quantized weights rounds its rows to 8 bits
  kFloatBeforeDequantizer,  // the same, but only where the weights come from a DequantizeLinear
  kApproximateGelu,         // GELU is computed with tanh instead of erf
  kTransposedValues,        // GroupQueryAttention's cache of values has its last axes swapped
};

// The name of an option that has this effect in the node's session, or null.
const char* FindOption(const Attributes& attributes, Effect effect);

// For an effect that the kernel cannot reproduce.
void RejectOption(const Attributes& attributes, Effect effect);

}  // namespace glufuse
