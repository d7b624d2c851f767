// AArch64 NEON, and optionally its dot product.
#pragma once

#include <arm_neon.h>

#define GLUFUSE_LANES 4
#include "kernels/isa/vectors.h"

namespace glufuse {
namespace {

// The 32 registers hold 20 sums, 4 vectors of weights and 5 broadcast values.
constexpr size_t kTileRows = 5;
constexpr size_t kTileVectors = 4;
constexpr size_t kDotRows = 4;
constexpr size_t kDotVectors = 4;

GLUFUSE_INLINE Floats Fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

GLUFUSE_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
GLUFUSE_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

GLUFUSE_INLINE Words Load8(const void* from) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(Load<uint32_t>(from)))));
}

GLUFUSE_INLINE Words Load16(const void* from) { return (Words)vmovl_u16(Load<uint16x4_t>(from)); }

GLUFUSE_INLINE void Store8(Words words, void* to) {
  const uint16x4_t halves = vmovn_u32((uint32x4_t)words);
  Store(vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0), to);
}

GLUFUSE_INLINE void Store16(Words words, void* to) { Store(vmovn_u32((uint32x4_t)words), to); }

GLUFUSE_INLINE Floats LoadFloat16(const void* from) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(Load<uint16x4_t>(from)));
}

GLUFUSE_INLINE void StoreFloat16(Floats values, void* to) {
  Store(vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)), to);
}

// The first of each pair goes to the low half, and the second to the high.
GLUFUSE_INLINE Ints ArrangePairs(Ints weights) {
  const int16x8_t pairs = (int16x8_t)weights;
  return (Ints)vcombine_s16(vget_low_s16(vuzp1q_s16(pairs, pairs)),
                            vget_low_s16(vuzp2q_s16(pairs, pairs)));
}

GLUFUSE_INLINE Ints DotPairs(Ints sum, Ints weights, Ints values) {
  const int16x8_t w = (int16x8_t)weights, x = (int16x8_t)values;
  return (Ints)vmlal_high_laneq_s16(vmlal_laneq_s16((int32x4_t)sum, vget_low_s16(w), x, 0), w, x,
                                    1);
}

#ifdef __ARM_FEATURE_DOTPROD
constexpr size_t kDigitRows4 = 4, kDigitRows8 = 4;

#define GLUFUSE_DOT_BYTE_OFFSET 128
GLUFUSE_INLINE Ints DotBegin(Ints start) { return start; }

GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)values);
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints) { return sum; }
#else
constexpr size_t kDigitRows4 = 1, kDigitRows8 = 1;

// The sums of one group fit 16 bits, because each half of a lane adds 16 products of at most 15 *
// 127.
GLUFUSE_INLINE Ints DotBegin(Ints) { return Ints{}; }

GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)values;
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return (Ints)vaddq_s16((int16x8_t)sum, vpaddq_s16(low, vmull_high_s8(a, b)));
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints start) {
  return (Ints)vpadalq_s16((int32x4_t)start, (int16x8_t)sum);
}
#endif

}  // namespace
}  // namespace glufuse
