// Compiled once for each instruction set.
#include "kernels/reductions/scan.h"
#include "kernels/reductions/xor_sum.h"

namespace glufuse {

extern const ReductionKernels GLUFUSE_TABLE(reductions) = {
    .scan_rows = ScanRows,
    .scan_columns = ScanColumns,
    .xor_sum = XorSum,
};

}  // namespace glufuse
