#include "gemm/formats.h"

#include <algorithm>

namespace glufuse {
namespace {

constexpr int64_t kIntegerAccuracyLevel = 4;
constexpr int64_t kColumns = kPanelColumns;

constexpr Part kFloats = {"weights", true, &Panel::weights, [](size_t depth, size_t) {
                            return Shape{int64_t(RoundUp(depth, kDepthStep)), kColumns};
                          }};
constexpr Part kNibbles = {"weights", false, &Panel::weights, [](size_t depth, size_t block) {
                             return Shape{int64_t(RoundUp(depth, block) / kDepthStep), kColumns, 4};
                           }};
constexpr Part kScales = {"scales", true, &Panel::scales, [](size_t depth, size_t block) {
                            return Shape{int64_t(CeilDiv(depth, block)), kColumns};
                          }};
constexpr Part kZeroPoints = {
    "zero points", false, &Panel::zero_points,
    [](size_t depth, size_t block) { return Shape{int64_t(CeilDiv(depth, 2 * block)), kColumns}; }};

}  // namespace

const std::vector<Format>& AllFormats() {
  // Never destroyed: sessions may outlive this library's static destructors.
  // clang-format off
  static const auto& formats = *new std::vector<Format>{
      {"", {kFloats}, {}, &FloatKernels::dense, nullptr, {}},
      {"Q4", {kNibbles, kScales}, {32, 64, 128},
       &FloatKernels::four_bit, &IntegerKernels::four_bit, {true, 8}},
      {"Q4Z", {kNibbles, kScales, kZeroPoints}, {32, 64, 128},
       &FloatKernels::four_bit_with_zeros, &IntegerKernels::four_bit_with_zeros, {true, 1}},
  };
  // clang-format on
  return formats;
}

Method::Method(const Format& stored, const Attributes& attributes, const InstructionSet& chosen)
    : format(stored), set(chosen), multiply((set.floats->*format.decoder).multiply) {
  const std::vector<int64_t>& sizes = format.block_sizes;
  if (!sizes.empty()) {
    block_size = size_t(attributes.Int("block_size", sizes.front(), sizes.back()));
    if (!std::count(sizes.begin(), sizes.end(), int64_t(block_size))) {
      Fail("block_size must be one of " + Describe(sizes));
    }
  }
  if (format.integer_microkernel &&
      attributes.Int("accuracy_level", 0, kIntegerAccuracyLevel) == kIntegerAccuracyLevel) {
    multiply = set.integers->*format.integer_microkernel;
    rows = format.integer_rows;
  }
}

}  // namespace glufuse
