#include "legacy/family.h"

namespace glufuse {

void RegisterLegacy(Registry& registry) {
  AddVersion1Ops(registry);
  AddVersion2Ops(registry);
}

}  // namespace glufuse
