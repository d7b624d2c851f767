// The dot products of digits with codes, where the instruction set has no suitable product of
// bytes. The two upper digits are joined into one 16-bit value, so two products do instead of
// three.
#pragma once

#include "kernels/gemm/dot_groups.h"

namespace glufuse {
namespace {

// The digits of `Group` values, widened to pairs of 16-bit integers.
template <size_t Group>
struct DigitPairs {
  GLUFUSE_INLINE DigitPairs(const DigitGroup& group, size_t start) {
    typedef int16_t Signed __attribute__((vector_size(16)));
    typedef uint16_t Unsigned __attribute__((vector_size(16)));
    const auto even = [](Unsigned bytes) { return (Unsigned)((Signed)(bytes << 8) >> 8); };
    const auto odd = [](Unsigned bytes) { return (Unsigned)((Signed)bytes >> 8); };
    for (size_t i = 0; i < Group; i += sizeof(Unsigned)) {
      const auto top = Load<Unsigned>(group.digits[0] + start + i);
      const auto middle = Load<Unsigned>(group.digits[1] + start + i);
      const auto bottom = Load<Unsigned>(group.digits[2] + start + i);
      Store((top << 8) + even(middle), upper[0] + i / 4);
      Store((top & 0xff00) + odd(middle), upper[1] + i / 4);
      Store(even(bottom), lower[0] + i / 4);
      Store(odd(bottom), lower[1] + i / 4);
    }
    // Without this barrier the compiler extracts each pair from a register instead of loading it.
    __asm__ volatile("" : "+m"(*this));
  }

  // Entry [i][quad] holds the values i and i + 2 of that quad.
  int32_t upper[2][Group / 4], lower[2][Group / 4];
};

// Like DotCodes on the three digits as rows. The sums differ from those only by carries.
template <size_t Bits, size_t Group, size_t Vectors, class Chunk, class Start>
GLUFUSE_INLINE void DotDigitPairs(Ints (&sums)[DigitGroup::kDigits][Vectors], const Chunk& chunk,
                                  size_t k, size_t first, const DigitPairs<Group>& pairs,
                                  Start start) {
  constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x10001;
  Ints upper[Vectors] = {}, lower[Vectors] = {};
#pragma GCC unroll 1
  for (size_t step = 0; step < Group / kKStep; ++step) {
    GLUFUSE_UNROLL
    for (size_t part = 0; part < 4; ++part) {
      const size_t half = part / 2, i = part % 2, quad = 2 * step + half;
      const uint32_t shift = uint32_t(8 * i + (Bits == 4 ? 4 * half : 0));
      const Ints upper_values = Ints{} + pairs.upper[i][quad];
      const Ints lower_values = Ints{} + pairs.lower[i][quad];
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) {
        const Words codes = chunk.Codes(k + step * kKStep, half, first + v * kLanes);
        const Words weights =
            shift + Bits == 16 ? (Words)((UnsignedShorts)codes >> shift) : (codes >> shift) & kMask;
        upper[v] = DotPairs(upper[v], ArrangePairs((Ints)weights), upper_values);
        lower[v] = DotPairs(lower[v], ArrangePairs((Ints)weights), lower_values);
      }
    }
  }
  GLUFUSE_UNROLL
  for (size_t v = 0; v < Vectors; ++v) {
    sums[0][v] = (upper[v] >> 8) + start(0, v);
    sums[1][v] = (upper[v] & 0xff) + start(1, v);
    sums[2][v] = lower[v] + start(2, v);
  }
}

}  // namespace
}  // namespace glufuse
