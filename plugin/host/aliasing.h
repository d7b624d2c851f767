// A caller may bind an output to the memory of an input. A fused node writes some results before it
// has read all its inputs, where the nodes that it replaced did not.
#pragma once

#include "host/op.h"

namespace glufuse {

// Runs the kernel on outputs that overlap no input, except as the op allows.
void RunWithoutAliasing(const OpDefinition& op, const Signature& types, const Kernel& kernel,
                        Context& context);

}  // namespace glufuse
