#include "gemm/formats.h"

#include <algorithm>
#include <string_view>

#include "host/options.h"

namespace glufuse {
namespace {

constexpr int64_t kIntegerAccuracyLevel = 4;
constexpr char kDequantized[] = "DQ";
constexpr int64_t kColumns = kPanelColumns;

int64_t CodeSteps(const MatrixSizes& e) {
  return int64_t(RoundUp(e.K, e.block_size ? e.block_size : kGroupSize) / kKStep);
}
Shape EachBlock(const MatrixSizes& e) { return {int64_t(e.Blocks()), kColumns}; }

// clang-format off
constexpr Part kFloats = {"weights", Type::kUndefined, [](const MatrixSizes& e) {
  return Shape{int64_t(RoundUp(e.K, kKStep)), kColumns}; }};
constexpr Part kCodes = {"weights", Type::kUint8, [](const MatrixSizes& e) {
  return Shape{CodeSteps(e), int64_t(e.bits / 4), kColumns, 4}; }};
constexpr Part kNibbles = {"weights", Type::kUint8, [](const MatrixSizes& e) {
  return Shape{CodeSteps(e), kColumns, 4}; }};
constexpr Part kPairs = {"weights", Type::kInt16, [](const MatrixSizes& e) {
  return Shape{int64_t(RoundUp(e.K, kInt16KStep) / 2), kColumns, 2}; }};
constexpr Part kScales = {"scales", Type::kUndefined, EachBlock};
constexpr Part kChunkScales = {"scales", Type::kFloat32, [](const MatrixSizes& e) {
  return Shape{int64_t(CeilDiv(e.K, kChunkK)), kColumns}; }};
constexpr Part kZeros = {"zero points", Type::kUint8, [](const MatrixSizes& e) {
  return Shape{int64_t(CeilDiv(e.Blocks() * e.bits, 8)), kColumns}; }};
constexpr Part kFloatZeros = {"zero points", Type::kFloat32, EachBlock};
// clang-format on

Decoder Dense(const InstructionSet& set) { return set.floats->dense; }
Decoder FourBit(const InstructionSet& set) { return set.floats->four_bit; }
Decoder FloatZeros(const InstructionSet& set) { return set.floats->four_bit_with_float_zeros; }
Decoder EightBit(const InstructionSet& set) { return set.floats->eight_bit; }
Decoder SixteenBit(const InstructionSet& set) { return set.integers->sixteen_bit; }

std::vector<Format> MakeFormats() {
  const std::vector<int64_t> blocks = {0, 16, 32, 64, 128, 256, 512, 1024};
  constexpr auto four = &Int8Kernels::four_bit, eight = &Int8Kernels::eight_bit;
  constexpr RowLayout floats = RowLayout::kFloat;
  // clang-format off
  return {
      {"",    0,  {kFloats},                      Dense,      floats, nullptr, {}, true},
      {"Q",   4,  {kCodes, kScales},              FourBit,    floats, four,    blocks, true},
      {"Q",   8,  {kCodes, kScales},              EightBit,   floats, eight,   blocks, true},
      {"QZ",  4,  {kCodes, kScales, kZeros},      FourBit,    floats, four,    blocks, true},
      {"QZ",  8,  {kCodes, kScales, kZeros},      EightBit,   floats, eight,   blocks, true},
      {"QF",  4,  {kCodes, kScales, kFloatZeros}, FloatZeros, floats, nullptr, blocks, false},
      {"DQ",  4,  {kCodes, kScales, kZeros},      FourBit,    floats, four,    blocks, false},
      {"DQ",  8,  {kCodes, kScales, kZeros},      EightBit,   floats, eight,   blocks, false},
      {"I16", 16, {kPairs, kChunkScales},         SixteenBit, RowLayout::kInt16, nullptr, {}, true},
  };
  // clang-format on
}

std::vector<Format> MakeVersion1Formats() {
  const std::vector<int64_t> blocks = {32, 64, 128};
  constexpr auto four = &Int8Kernels::four_bit;
  constexpr RowLayout floats = RowLayout::kFloat;
  // clang-format off
  return {
      {"",    0, {kFloats},                   Dense,   floats, nullptr, {},     false, true},
      {"Q4",  4, {kNibbles, kScales},         FourBit, floats, four,    blocks, false, true},
      {"Q4Z", 4, {kNibbles, kScales, kZeros}, FourBit, floats, four,    blocks, false, true},
  };
  // clang-format on
}

size_t ReadBlockSize(const Format& format, const Attributes& attributes, size_t number) {
  const std::vector<int64_t>& sizes = format.block_sizes;
  if (sizes.empty()) return 0;
  const std::string name = "block_size" + (format.is_uniform ? "" : "_" + std::to_string(number));
  const int64_t size = attributes.Int(name, sizes.front(), sizes.back());
  if (!std::count(sizes.begin(), sizes.end(), size))
    Fail(name + " must be one of " + Describe(sizes));
  return size_t(size);
}

}  // namespace

const std::vector<Format>& AllFormats() {
  // Never destroyed: sessions may outlive this library's static destructors.
  static const auto& formats = *new std::vector<Format>(MakeFormats());
  return formats;
}

const std::vector<Format>& Version1Formats() {
  static const auto& formats = *new std::vector<Format>(MakeVersion1Formats());
  return formats;
}

std::pair<const Format*, MatrixSizes> ReadFormat(const Format& named, const Attributes& attributes,
                                                 size_t number, size_t K) {
  const size_t block_size = ReadBlockSize(named, attributes, number);
  if (named.block_sizes.empty() || named.is_uniform) return {&named, {K, named.bits, block_size}};
  const std::string name = "bits_" + std::to_string(number);
  const size_t bits = size_t(attributes.Int(name, 1, 8));
  for (const Format& format : AllFormats()) {
    if (std::string_view(format.suffix) == named.suffix && format.bits == bits) {
      return {&format, {K, bits, block_size}};
    }
  }
  Fail("attribute '" + name + "' is " + std::to_string(bits) + ", for which there is no kernel");
}

RowEncoding::RowEncoding(const Format& named, const Attributes& attributes, size_t matrices,
                         const InstructionSet& chosen)
    : set(chosen), rows(named.rows) {
  if (!named.int8_microkernel ||
      attributes.Int("accuracy_level", 0, kIntegerAccuracyLevel) != kIntegerAccuracyLevel) {
    return;
  }
  float_option = FindOption(attributes, Effect::kFloatActivations);
  if (!float_option && std::string_view(named.suffix) == kDequantized) {
    float_option = FindOption(attributes, Effect::kFloatBeforeDequantizer);
  }
  if (float_option) return;
  rows = RowLayout::kInt8;
  for (size_t number = 0; number < matrices; ++number) {
    if (ReadBlockSize(named, attributes, number) == kFineGroupSize) rows = RowLayout::kFineInt8;
  }
}

}  // namespace glufuse
