// Generic vector code of any SIMD width, for baseline x86-64 and for other processors.
#pragma once

#ifndef GLUFUSE_LANES
#define GLUFUSE_LANES 4
#endif
#include "kernels/isa/vectors.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace glufuse {
namespace {

// At 16 lanes these are AVX-512's tiles, so that its loops can be tested on any processor.
constexpr size_t kTileRows = kLanes == 16 ? 12 : 4;
constexpr size_t kTileVectors = 2;
constexpr size_t kDotRows = kLanes == 16 ? 12 : 3;
constexpr size_t kDotVectors = 2;
constexpr size_t kDigitRows4 = kLanes == 16 ? 4 : 2, kDigitRows8 = kDigitRows4;

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

GLUFUSE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }

GLUFUSE_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
GLUFUSE_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

GLUFUSE_INLINE Words Load8(const void* from) {
  return __builtin_convertvector(Load<Bytes>(from), Words);
}

GLUFUSE_INLINE Words Load16(const void* from) {
  return __builtin_convertvector(Load<Halves>(from), Words);
}

GLUFUSE_INLINE void Store8(Words words, void* to) {
  Store(__builtin_convertvector(words, Bytes), to);
}

GLUFUSE_INLINE void Store16(Words words, void* to) {
  Store(__builtin_convertvector(words, Halves), to);
}

GLUFUSE_INLINE Floats LoadFloat16(const void* from) {
  const Words bits = Load16(from);
  const Words moved = (bits & 0x7fff) << 13;
  const Words normal = moved + ((127 - 15) << 23);
  // A subnormal is read as a normal number with the smallest exponent, and the implied leading bit
  // is then subtracted.
  const Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = (Ints)moved < (1 << 23) ? subnormal : normal;
  const Words magnitude = (Ints)moved >= (31 << 23) ? moved | 0x7f800000 : finite;
  return (Floats)(magnitude | ((bits & 0x8000) << 16));
}

GLUFUSE_INLINE void StoreFloat16(Floats values, void* to) {
  const Words magnitude = (Words)values & 0x7fffffff;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The last place of 0.5 is float16's least subnormal, so this addition does the rounding.
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - (Words)Splat(0.5f);
  Words bits = (Floats)magnitude < 0x1p-14f ? subnormal : normal;
  bits = (Floats)magnitude >= 65520.0f ? Words{} + 0x7c00 : bits;
  bits = values != values ? Words{} + 0x7e00 : bits;
  Store16(bits | (((Words)values >> 16) & 0x8000), to);
}

GLUFUSE_INLINE Ints ArrangePairs(Ints weights) { return weights; }

// Unsigned sums wrap, as they may for weights that were not scaled as they should be.
GLUFUSE_INLINE Ints DotPairs(Ints sum, Ints weights, Ints values) {
#if defined(__SSE2__) && GLUFUSE_LANES == 4
  return (Ints)((Words)sum + (Words)_mm_madd_epi16((__m128i)weights, (__m128i)values));
#else
  const auto low = [](Ints pair) { return (Ints)((Words)pair << 16) >> 16; };
  return (Ints)((Words)sum + (Words)(low(weights) * low(values)) +
                (Words)((weights >> 16) * (values >> 16)));
#endif
}

// At 16 lanes, Dot stands for a real instruction, so that the loops which use one are tested.
#if GLUFUSE_LANES != 16
#define GLUFUSE_EMULATES_DOT
#endif

// The sums of one group fit 16 bits, because each half of a lane adds 16 products of at most 15 *
// 127.
GLUFUSE_INLINE Ints DotBegin(Ints) { return Ints{}; }

GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  const Shorts even = (Shorts)(((Words)values & 0x00ff00ff) << 8) >> 8;
  const Shorts odd = (Shorts)values >> 8;
  return (Ints)((Shorts)sum + ((Shorts)weights & 0xff) * even + ((Shorts)weights >> 8) * odd);
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints start) {
  return start + (sum >> 16) + ((Ints)((Words)sum << 16) >> 16);
}

}  // namespace
}  // namespace glufuse
