// The ops of attention.
#pragma once

#include "host/registry.h"

namespace glufuse {

OpDefinition AttentionOp();
void AddGroupQueryOps(Registry& registry);

}  // namespace glufuse
