// AVX-512 F, BW, DQ and VL, and optionally VNNI.
#pragma once

#include <immintrin.h>

#define GLUFUSE_LANES 16
#include "kernels/isa/vectors.h"

namespace glufuse {
namespace {

// 24 sums leave 8 of the 32 registers for decoding weights.
constexpr size_t kTileRows = 12;
constexpr size_t kTileVectors = 2;
constexpr size_t kDotRows = 12;
constexpr size_t kDotVectors = 2;

// The unmasked intrinsics trip GCC 12's warning about uninitialized values.
constexpr __mmask16 kAllLanes = 0xffff;

GLUFUSE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#define GLUFUSE_HAS_FMA231
GLUFUSE_INLINE Floats Min(Floats a, Floats b) { return _mm512_maskz_min_ps(kAllLanes, a, b); }
GLUFUSE_INLINE Floats Max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }

#define GLUFUSE_HAS_MASKS
GLUFUSE_INLINE Words LoadBytes(const void* from, size_t bytes) {
  return (Words)_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
}

GLUFUSE_INLINE void StoreBytes(Words words, void* to, size_t bytes) {
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, (__m512i)words);
}

#define GLUFUSE_HAS_SCALE
GLUFUSE_INLINE Floats Round(Floats x) {
  return _mm512_maskz_roundscale_ps(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// An infinite exponent gives zero or infinity even if x is NaN.
GLUFUSE_INLINE Floats TimesPowerOfTwo(Floats x, Floats exponent) {
  return _mm512_maskz_scalef_ps(kAllLanes, x, exponent);
}

GLUFUSE_INLINE Words Load8(const void* from) {
  return (Words)_mm512_maskz_cvtepu8_epi32(kAllLanes, Load<__m128i>(from));
}

GLUFUSE_INLINE Words Load16(const void* from) {
  return (Words)_mm512_maskz_cvtepu16_epi32(kAllLanes, Load<__m256i>(from));
}

GLUFUSE_INLINE void Store8(Words words, void* to) {
  Store(_mm512_maskz_cvtepi32_epi8(kAllLanes, (__m512i)words), to);
}

GLUFUSE_INLINE void Store16(Words words, void* to) {
  Store(_mm512_maskz_cvtepi32_epi16(kAllLanes, (__m512i)words), to);
}

GLUFUSE_INLINE Floats LoadFloat16(const void* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, Load<__m256i>(from));
}

GLUFUSE_INLINE void StoreFloat16(Floats values, void* to) {
  Store(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT), to);
}

GLUFUSE_INLINE Ints ArrangePairs(Ints weights) { return weights; }

#ifdef __AVX512VNNI__
constexpr size_t kDigitRows4 = 4, kDigitRows8 = 4;

GLUFUSE_INLINE Ints DotPairs(Ints sum, Ints weights, Ints values) {
  __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(values));
  return sum;
}

#define GLUFUSE_DOT_BYTE_OFFSET 0
GLUFUSE_INLINE Ints DotBegin(Ints start) { return start; }

// GCC 12 copies the sum to another register around each use of the intrinsic.
GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(values));
  return sum;
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints) { return sum; }
#else
constexpr size_t kDigitRows4 = 3, kDigitRows8 = 1;

GLUFUSE_INLINE Ints DotPairs(Ints sum, Ints weights, Ints values) {
  Ints products;
  __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(products)
                   : "v"(weights), "v"(values));
  return sum;
}

// The sums of one group fit 16 bits, because each half of a lane adds 16 products of at most 15 *
// 127.
GLUFUSE_INLINE Ints DotBegin(Ints) { return Ints{}; }

GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  sum = (Ints)((Shorts)sum + (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)values));
  // Stops the compiler from regrouping the additions, which spills the products to memory.
  __asm__("" : "+v"(sum));
  return sum;
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints start) {
  return start + (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
}
#endif

}  // namespace
}  // namespace glufuse
