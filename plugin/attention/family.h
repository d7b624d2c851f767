// The ops of attention.
#pragma once

#include "host/registry.h"

namespace glufuse {

OpDefinition AttentionOp();

}  // namespace glufuse
