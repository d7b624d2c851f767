#include "reductions/family.h"

namespace glufuse {

void RegisterReductions(Registry& registry) {
  registry.Add("CumSum", CumSumOp());
  registry.Add("SaturatedReduceXorSum", XorSumOp(Type::kInt16));
  registry.Add("ReduceXorSum32", XorSumOp(Type::kInt32));
  registry.Add("ReduceXorSum64", XorSumOp(Type::kInt64));
  registry.AddConstant("scan_rows", kRowsPerVector);
}

}  // namespace glufuse
