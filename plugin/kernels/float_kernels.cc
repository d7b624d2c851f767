// Compiled once for each instruction set.
#include "kernels/elementwise.h"
#include "kernels/epilogues.h"
#include "kernels/gemm.h"
#include "kernels/rows.h"
#include "kernels/scan.h"
#include "kernels/xor_sum.h"

namespace glufuse {

extern const FloatKernels GLUFUSE_TABLE = {
    kTileRows,
    Swish,
    Glu,
    Widen,
    SumSquares,
    CopyRows,
    kDenseDecoder,
    kDecoder<DequantizedChunk<false>>,
    kDecoder<DequantizedChunk<true>>,
    Activate,
    Finish,
    ScanRows,
    ScanColumns,
    XorSum,
};

}  // namespace glufuse
