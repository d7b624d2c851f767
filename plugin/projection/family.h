// The ops that read packed weights.
#pragma once

#include "host/registry.h"

namespace glufuse {

OpDefinition LinearOp();
OpDefinition MlpOp();
OpDefinition EmbeddingOp();

}  // namespace glufuse
