// Compiled once for each instruction set.
#include "kernels/gemm/decoders.h"
#include "kernels/gemm/epilogues.h"
#include "kernels/gemm/rows.h"

namespace glufuse {

extern const FloatKernels GLUFUSE_TABLE(float) = {
  .lanes = kLanes,
  .tile_rows = kTileRows,
  .widen = Widen,
  .statistics = Statistics,
  .normalize = Normalize,
  .copy_rows = CopyRows,
  .dense = kDenseDecoder,
  .four_bit = kDecoder<DequantizedChunk<4, uint32_t>>,
  .four_bit_with_float_zeros = kDecoder<DequantizedChunk<4, float>>,
  .eight_bit = kDecoder<DequantizedChunk<8, uint32_t>>,
  .activate = Activate,
  .finish = Finish,
};

}  // namespace glufuse
