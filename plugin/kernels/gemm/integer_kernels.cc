// Compiled once for each kind of dot product instruction.
#include "kernels/gemm/digit_products.h"
#include "kernels/gemm/int16_products.h"
#include "kernels/gemm/int8_products.h"

namespace glufuse {

extern const IntegerKernels GLUFUSE_TABLE(integer) = {
    .coarse = kInt8Kernels<kGroupSize>,
    .fine = kInt8Kernels<kFineGroupSize>,
    .digits = kDigitKernels,
    .round_rows = RoundRows,
    .sixteen_bit = {MultiplyPairs<>, ReadPairedColumn},
};

}  // namespace glufuse
