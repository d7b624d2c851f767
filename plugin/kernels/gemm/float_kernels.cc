// Compiled once for each instruction set.
#include "kernels/activation/elementwise.h"
#include "kernels/gemm/decoders.h"
#include "kernels/gemm/epilogues.h"
#include "kernels/gemm/rows.h"
#include "kernels/reductions/scan.h"
#include "kernels/reductions/xor_sum.h"

namespace glufuse {

extern const FloatKernels GLUFUSE_TABLE = {
    kLanes,
    kTileRows,
    Swish,
    Glu,
    Widen,
    SumSquares,
    CopyRows,
    kDenseDecoder,
    kDecoder<DequantizedChunk<4, uint32_t>>,
    kDecoder<DequantizedChunk<4, float>>,
    kDecoder<DequantizedChunk<8, uint32_t>>,
    Activate,
    Finish,
    ScanRows,
    ScanColumns,
    XorSum,
};

}  // namespace glufuse
