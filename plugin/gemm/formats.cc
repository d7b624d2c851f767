// passes/glufuse/weights/ packs the same formats.
#include "gemm/formats.h"

namespace glufuse {
namespace {

constexpr int64_t kColumns = kPanelColumns;

Shape FloatsShape(const MatrixSizes& sizes) {
  return {int64_t(RoundUp(sizes.K, kKStep)), kColumns};
}
Shape CodesShape(const MatrixSizes& sizes) {
  const size_t padded_K = RoundUp(sizes.K, sizes.block_size ? sizes.block_size : kGroupSize);
  return {int64_t(padded_K / kKStep), int64_t(sizes.bits / 4), kColumns, 4};
}
Shape PairsShape(const MatrixSizes& sizes) {
  return {int64_t(RoundUp(sizes.K, kInt16KStep) / 2), kColumns, 2};
}
Shape OnePerBlock(const MatrixSizes& sizes) { return {int64_t(sizes.Blocks()), kColumns}; }
Shape OnePerChunk(const MatrixSizes& sizes) {
  return {int64_t(CeilDiv(sizes.K, kChunkK)), kColumns};
}
Shape OneCodePerBlock(const MatrixSizes& sizes) {
  return {int64_t(CeilDiv(sizes.Blocks() * sizes.bits, 8)), kColumns};
}

Decoder Dense(const InstructionSet& set) { return set.floats->dense; }
Decoder FourBit(const InstructionSet& set) { return set.floats->four_bit; }
Decoder FloatZeros(const InstructionSet& set) { return set.floats->four_bit_with_float_zeros; }
Decoder EightBit(const InstructionSet& set) { return set.floats->eight_bit; }
Decoder SixteenBit(const InstructionSet& set) { return set.integers->sixteen_bit; }

std::vector<Format> MakeFormats() {
  const Part floats = {"weights", Type::kUndefined, FloatsShape};
  const Part codes = {"weights", Type::kUint8, CodesShape};
  const Part pairs = {"weights", Type::kInt16, PairsShape};
  const Part scales = {"scales", Type::kUndefined, OnePerBlock};
  const Part chunk_scales = {"scales", Type::kFloat32, OnePerChunk};
  const Part zeros = {"zero points", Type::kUint8, OneCodePerBlock};
  const Part float_zeros = {"zero points", Type::kFloat32, OnePerBlock};
  const std::vector<Coding> four_or_eight_bits = {
      {.bits = 4,
       .decoder = FourBit,
       .int8_microkernel = &Int8Kernels::four_bit,
       .digit_kernel = &DigitKernels::four_bit},
      {.bits = 8,
       .decoder = EightBit,
       .int8_microkernel = &Int8Kernels::eight_bit,
       .digit_kernel = &DigitKernels::eight_bit},
  };
  std::vector<int64_t> blocks = {0};
  for (int64_t size = kMinBlockSize; size <= kMaxBlockSize; size *= 2) blocks.push_back(size);
  return {
      {.name = "float",
       .parts = {floats},
       .codings = {{.bits = 0, .decoder = Dense}},
       .allows_lookup = true},
      {.name = "Q",
       .parts = {codes, scales},
       .codings = four_or_eight_bits,
       .block_sizes = blocks,
       .allows_lookup = true},
      {.name = "QZ",
       .parts = {codes, scales, zeros},
       .codings = four_or_eight_bits,
       .block_sizes = blocks,
       .allows_lookup = true},
      {.name = "QF",
       .parts = {codes, scales, float_zeros},
       .codings = {{.bits = 4,
                    .decoder = FloatZeros,
                    .digit_kernel = &DigitKernels::four_bit_with_float_zeros}},
       .block_sizes = blocks},
      {.name = "DQ",
       .parts = {codes, scales, zeros},
       .codings = four_or_eight_bits,
       .block_sizes = blocks,
       .is_from_dequantizer = true},
      {.name = "I16",
       .parts = {pairs, chunk_scales},
       .codings = {{.bits = 16, .decoder = SixteenBit}},
       .rows = Int16Rows,
       .allows_lookup = true},
  };
}

}  // namespace

const std::vector<Format>& AllFormats() {
  // It is never destroyed, because sessions may outlive this library's static destructors.
  static const auto& formats = *new std::vector<Format>(MakeFormats());
  return formats;
}

}  // namespace glufuse
