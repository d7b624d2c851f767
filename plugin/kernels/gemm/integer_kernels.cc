// Compiled once for each kind of dot product instruction.
#include "kernels/gemm/int16_products.h"
#include "kernels/gemm/int8_products.h"

namespace glufuse {

extern const IntegerKernels GLUFUSE_TABLE = {
    kInt8Kernels<kGroupSize>,
    kInt8Kernels<kFineGroupSize>,
    RoundRows,
    {MultiplyPairs<>, ReadPairedColumn},
};

}  // namespace glufuse
