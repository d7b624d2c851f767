// The op names that only stored models have. Each is an adapter over a current kernel.
//
// This folder is closed. Its names come from fixed lists, which do not grow when a format or an
// activation is added.
#pragma once

#include "host/registry.h"

namespace glufuse {

constexpr Type kFloat = Type::kFloat32, kHalf = Type::kFloat16, kBfloat = Type::kBfloat16;

void AddVersion1Ops(Registry& registry);
void AddVersion2Ops(Registry& registry);

}  // namespace glufuse
