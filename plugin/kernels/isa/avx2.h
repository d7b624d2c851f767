// AVX2 with FMA and F16C, and optionally AVX-VNNI.
#pragma once

#include <immintrin.h>

#define GLUFUSE_LANES 8
#include "kernels/isa/vectors.h"

namespace glufuse {
namespace {

// The 16 registers hold 12 sums, 2 vectors of weights and one broadcast value.
constexpr size_t kTileRows = 6;
constexpr size_t kTileVectors = 2;
constexpr size_t kDotRows = 4;
constexpr size_t kDotVectors = 2;

GLUFUSE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#define GLUFUSE_HAS_FMA231
GLUFUSE_INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
GLUFUSE_INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

GLUFUSE_INLINE Words Load8(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from)));
}

GLUFUSE_INLINE Words Load16(const void* from) {
  return (Words)_mm256_cvtepu16_epi32(Load<__m128i>(from));
}

GLUFUSE_INLINE void Store8(Words words, void* to) {
  const __m256i low_bytes = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  const __m128i both =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1));
  Store(both[0], to);
}

GLUFUSE_INLINE void Store16(Words words, void* to) {
  const __m256i both = (__m256i)words;
  Store(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)), to);
}

#define GLUFUSE_HAS_HALVES
// Clears the low half of each word. The zeros come from the shifted words, so no register is needed
// for a mask.
GLUFUSE_INLINE Words HighHalves(Words words) {
  return (Words)_mm256_blend_epi16((__m256i)words, (__m256i)(words << 16), 0x55);
}

// Computes words << 16 with a shuffle, which needs one more register. On Intel's processors a shift
// would compete with the FMAs for a port.
GLUFUSE_INLINE Words LowHalves(Words words) {
  const Words picks = (Words)(LaneNumbers() % 4 * 0x04040000 + 0x01008080);
  return (Words)_mm256_shuffle_epi8((__m256i)words, (__m256i)picks);
}

GLUFUSE_INLINE Floats LoadFloat16(const void* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

GLUFUSE_INLINE void StoreFloat16(Floats values, void* to) {
  Store(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
}

// Loads less than a whole vector without going through memory, because reading a vector back from
// narrower stores stalls.
#define GLUFUSE_HAS_MASKS
GLUFUSE_INLINE Words LoadBytes(const void* from, size_t bytes) {
  const Ints lanes = LaneNumbers();
  const int32_t whole = int32_t(bytes / 4);
  const Words words =
      (Words)_mm256_maskload_epi32(static_cast<const int*>(from), (__m256i)(lanes < whole));
  if (bytes % 4 == 0) return words;
  const auto* rest = static_cast<const uint8_t*>(from) + bytes / 4 * 4;
  uint32_t last = bytes & 2 ? Load<uint16_t>(rest) : 0;
  if (bytes & 1) last |= uint32_t(rest[bytes & 2]) << (bytes & 2) * 8;
  return words | ((Words)(lanes == whole) & last);
}

// Stores 16, 8, 4, 2 and 1 bytes as needed, because a masked store is microcoded before Zen 4.
GLUFUSE_INLINE void StoreBytes(Words words, void* to, size_t bytes) {
  char* out = static_cast<char*>(to);
  __m128i half = _mm256_castsi256_si128((__m256i)words);
  if (bytes & 16) Store(half, out), half = _mm256_extracti128_si256((__m256i)words, 1);
  uint64_t rest = uint64_t(half[0]);
  if (bytes & 8) Store(rest, out + (bytes & 16)), rest = uint64_t(half[1]);
  if (bytes & 4) Store(uint32_t(rest), out + (bytes & 24)), rest >>= 32;
  if (bytes & 2) Store(uint16_t(rest), out + (bytes & 28)), rest >>= 16;
  if (bytes & 1) Store(uint8_t(rest), out + (bytes & 30));
}

GLUFUSE_INLINE Ints ArrangePairs(Ints weights) { return weights; }

#ifdef __AVXVNNI__
constexpr size_t kDigitRows4 = 4, kDigitRows8 = 4;

GLUFUSE_INLINE Ints DotPairs(Ints sum, Ints weights, Ints values) {
  __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(values));
  return sum;
}

#define GLUFUSE_DOT_BYTE_OFFSET 0
GLUFUSE_INLINE Ints DotBegin(Ints start) { return start; }

GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)values);
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints) { return sum; }
#else
constexpr size_t kDigitRows4 = 3, kDigitRows8 = 1;

GLUFUSE_INLINE Ints DotPairs(Ints sum, Ints weights, Ints values) {
  Ints products;
  __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                   : "+x"(sum), "=&x"(products)
                   : "x"(weights), "x"(values));
  return sum;
}

// The sums of one group fit 16 bits, because each half of a lane adds 16 products of at most 15 *
// 127.
GLUFUSE_INLINE Ints DotBegin(Ints) { return Ints{}; }

GLUFUSE_INLINE Ints Dot(Ints sum, Words weights, Ints values) {
  sum = (Ints)((Shorts)sum + (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)values));
  // Stops the compiler from regrouping the additions, which spills the products to memory.
  __asm__("" : "+x"(sum));
  return sum;
}

GLUFUSE_INLINE Ints DotEnd(Ints sum, Ints start) {
  return start + (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
}
#endif

}  // namespace
}  // namespace glufuse
