// Compiled once for each instruction set.
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/scan.h"
#include "kernels/xor_sum.h"

namespace glufuse {

extern const FloatKernels GLUFUSE_TABLE = {
    kTileRows, Swish, Glu, Widen, Multiply, Activate, Finish, ScanRows, ScanColumns, XorSum,
};

}  // namespace glufuse
