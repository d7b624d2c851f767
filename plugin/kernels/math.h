// Polynomials and exponentials on vectors.
#pragma once

#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr double kLog2e = 1.4426950408889634;

template <size_t Terms>
GLUFUSE_INLINE Floats Polynomial(Floats x, const float (&ascending)[Terms]) {
  Floats sum = Splat(ascending[Terms - 1]);
  GLUFUSE_UNROLL
  for (size_t i = Terms - 1; i > 0; --i) sum = Fma(sum, x, Splat(ascending[i - 1]));
  return sum;
}

// Returns 2^t for t from -127 to 128. With PlusOne it returns 1 + 2^t.
template <bool PlusOne = false>
GLUFUSE_INLINE Floats Exp2InRange(Floats t) {
  // A minimax fit on [-0.5, 0.5], with a relative error of 9.2e-8.
  constexpr float kFit[] = {1.0f,          0.693147004f,   0.240222424f,
                            0.0555073358f, 0.00967151672f, 0.00132647366f};
#ifdef GLUFUSE_HAS_SCALE
  const Floats whole = Round(t);
  const Floats power = TimesPowerOfTwo(Polynomial(t - whole, kFit), whole);
  return PlusOne ? 1 + power : power;
#else
  const Floats biased = t + (kRounder + 127);
  const Floats fraction = Polynomial(t - (biased - (kRounder + 127)), kFit);
  const Floats whole = (Floats)((Words)biased << 23);
  return PlusOne ? Fma(fraction, whole, Splat(1)) : fraction * whole;
#endif
}

// The same for any t. Far enough out, 2^t is exactly zero or infinity.
template <bool PlusOne = false>
GLUFUSE_INLINE Floats Exp2(Floats t) {
#ifndef GLUFUSE_HAS_SCALE
  t = Max(Min(t, Splat(128)), Splat(-127));
#endif
  return Exp2InRange<PlusOne>(t);
}

// Returns x / (1 + 2^t). For a huge t it divides by infinity, which gives the right limit.
GLUFUSE_INLINE Floats DivideByOnePlusExp2(Floats x, Floats t) { return x / Exp2<true>(t); }

}  // namespace
}  // namespace glufuse
