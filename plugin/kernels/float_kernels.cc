// Compiled once for each instruction set.
#include "kernels/decoders.h"
#include "kernels/elementwise.h"
#include "kernels/epilogues.h"
#include "kernels/rows.h"
#include "kernels/scan.h"
#include "kernels/xor_sum.h"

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
