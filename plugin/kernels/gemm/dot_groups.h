// The integer dot products of one group of 8-bit values with 4- or 8-bit codes.
#pragma once

#include "kernels/gemm/panels.h"

namespace glufuse {
namespace {

// Reorders each eight values so that the four even ones come before the four odd ones.
template <size_t Vector>
struct NibbleOrder {
  static constexpr uint32_t At(size_t lane) {
    const size_t i = Vector * kLanes + lane;
    return uint32_t(i / 8 * 8 + i % 4 * 2 + i / 4 % 2);
  }
};

// Loads kGroupSize values in that order.
GLUFUSE_INLINE void LoadInNibbleOrder(const float* in, Floats (&x)[kGroupSize / kLanes]) {
  for (size_t v = 0; v < kGroupSize / kLanes; v += 2) {
    const Floats low = Load<Floats>(in + v * kLanes), high = Load<Floats>(in + (v + 1) * kLanes);
    x[v] = Shuffle<NibbleOrder<0>>(low, high);
    x[v + 1] = Shuffle<NibbleOrder<1>>(low, high);
  }
}

#ifdef GLUFUSE_DOT_BYTE_OFFSET
constexpr bool kDotTakesBytes = true;
constexpr int kByteOffset = GLUFUSE_DOT_BYTE_OFFSET;
#else
constexpr bool kDotTakesBytes = false;
constexpr int kByteOffset = 0;
#endif

#ifdef GLUFUSE_EMULATES_DOT
constexpr bool kHasByteProduct = false;
#else
constexpr bool kHasByteProduct = true;
#endif

// DotCodes multiplies by each code less this.
template <size_t Bits>
constexpr int kCodeOffset = Bits == 8 ? kByteOffset : 0;

// Computes one group's sums for a tile. They start from `start(row, v)`. `values(row)` points at
// a row's part of the group, and `weights(k, half, column)` returns the four even or the four odd
// weights of the eight from k on. It calls before(quad) ahead of each four values.
template <size_t Group, size_t Rows, size_t Vectors, class Values, class Start, class Weights,
          class Before>
GLUFUSE_INLINE void DotGroup(Ints (&sums)[Rows][Vectors], Values values, size_t k, Start start,
                             Weights weights, Before before) {
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[row][v] = DotBegin(start(row, v));
  }
  GLUFUSE_UNROLL
  for (size_t quad = 0; quad < Group / 4; ++quad) {
    before(quad);
    Words w[Vectors];
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      w[v] = InRegister(weights(k + quad / 2 * kKStep, quad % 2, v * kLanes));
    }
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      const Ints x = Ints{} + Load<int32_t>(values(row) + 4 * quad);
      GLUFUSE_UNROLL
      for (size_t v = 0; v < Vectors; ++v) sums[row][v] = Dot(sums[row][v], w[v], x);
    }
  }
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[row][v] = DotEnd(sums[row][v], start(row, v));
  }
}

// Runs DotGroup on a chunk's codes, in the columns from `first` on. At even intervals it calls
// step(part), with each part from 0 to kKStep - 1.
template <size_t Bits, size_t Group, size_t Rows, size_t Vectors, class Chunk, class Values,
          class Start, class Step>
GLUFUSE_INLINE void DotCodes(Ints (&sums)[Rows][Vectors], const Chunk& chunk, size_t k,
                             size_t first, Values values, Start start, Step step) {
  constexpr size_t kQuads = Group / 4, kPasses = Bits == 4 || kDotTakesBytes ? 1 : 2;
  const auto in_pass = [&](size_t pass) GLUFUSE_INLINE_LAMBDA {
    return [&, pass](size_t quad) GLUFUSE_INLINE_LAMBDA {
      GLUFUSE_UNROLL
      for (size_t part = 0; part < kKStep; ++part) {
        if (part * kQuads * kPasses / kKStep == pass * kQuads + quad) step(part);
      }
    };
  };
  const auto nibbles = [&](auto shift) GLUFUSE_INLINE_LAMBDA {
    return [&, shift](size_t at, size_t half, size_t column) GLUFUSE_INLINE_LAMBDA {
      return (chunk.Codes(at, half, first + column) >> uint32_t(shift(half))) & 0x0f0f0f0f;
    };
  };
  if constexpr (Bits == 4) {
    const auto weights = nibbles([](size_t half) { return 4 * half; });
    DotGroup<Group>(sums, values, k, start, weights, in_pass(0));
  } else if constexpr (kDotTakesBytes) {
    const auto weights = [&](size_t at, size_t half, size_t column) GLUFUSE_INLINE_LAMBDA {
      return chunk.Codes(at, half, first + column) ^ (kByteOffset * 0x01010101u);
    };
    DotGroup<Group>(sums, values, k, start, weights, in_pass(0));
  } else {
    // Whole bytes would saturate the 16-bit sums of Dot, so each is multiplied as two nibbles.
    Ints high[Rows][Vectors];
    const auto from_zero = [](size_t, size_t) { return Ints{}; };
    DotGroup<Group>(high, values, k, from_zero, nibbles([](size_t) { return 4; }), in_pass(0));
    // Without this barrier the compiler spills everything that the first half has loaded to the
    // stack.
    __asm__ volatile("" ::: "memory");
    const auto after_high = [&](size_t row, size_t v)
                                GLUFUSE_INLINE_LAMBDA { return high[row][v] * 16 + start(row, v); };
    DotGroup<Group>(sums, values, k, after_high, nibbles([](size_t) { return 0; }), in_pass(1));
  }
}

}  // namespace
}  // namespace glufuse
