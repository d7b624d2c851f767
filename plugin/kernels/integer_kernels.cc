// Compiled once for each kind of dot product instruction.
#include "kernels/int16_products.h"
#include "kernels/int8_products.h"

namespace glufuse {

extern const IntegerKernels GLUFUSE_TABLE = {
    kInt8Kernels<kGroupDepth>,
    kInt8Kernels<kFineGroupDepth>,
    RoundRows,
    {MultiplyPairs<>, ReadPairedColumn},
};

}  // namespace glufuse
