// The exact sum of a XOR b over signed 16-bit integers.
#pragma once

#include "kernels/reductions/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// A 32-bit SIMD lane cannot overflow within this many 16-bit elements.
constexpr size_t kXorSumSpan = 1 << 16;

int64_t XorSumSpan(const int16_t* a, const int16_t* b, size_t count) {
  Ints sums = {};
  size_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Words pairs = Load<Words>(a + i) ^ Load<Words>(b + i);
    sums += ((Ints)pairs >> 16) + ((Ints)(pairs << 16) >> 16);
  }
  int64_t total = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) total += sums[lane];
  for (; i < count; ++i) total += a[i] ^ b[i];
  return total;
}

int64_t XorSum(const int16_t* a, const int16_t* b, size_t count, size_t tile) {
  const size_t step = Min(tile, kXorSumSpan);
  int64_t total = 0;
  for (size_t start = 0; start < count; start += step) {
    total += XorSumSpan(a + start, b + start, Min(step, count - start));
  }
  return total;
}

}  // namespace
}  // namespace glufuse
