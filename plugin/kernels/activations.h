// The activations, each as a function of one vector of gates and one of values.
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

// 2^t, for t from -127 to 128, and perhaps one more.
template <bool PlusOne = false>
GLUFUSE_INLINE Floats Exp2InRange(Floats t) {
  // Minimax on [-0.5, 0.5]: relative error 9.2e-8.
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

// For any t: far enough out it is exactly zero or infinity.
template <bool PlusOne = false>
GLUFUSE_INLINE Floats Exp2(Floats t) {
#ifndef GLUFUSE_HAS_SCALE
  t = Max(Min(t, Splat(128)), Splat(-127));
#endif
  return Exp2InRange<PlusOne>(t);
}

// Dividing by infinity gives the right limit for huge negative gates.
GLUFUSE_INLINE Floats DivideByOnePlusExp2(Floats x, Floats t) { return x / Exp2<true>(t); }

struct SwishGate {
  explicit SwishGate(const Activation& activation)
      : slope(Splat(float(-kLog2e * activation.alpha))) {}
  GLUFUSE_INLINE Floats operator()(Floats x) const { return DivideByOnePlusExp2(x, x * slope); }
  GLUFUSE_INLINE Floats operator()(Floats gate, Floats value) const { return (*this)(gate)*value; }
  Floats slope;
};

struct ClampedSwishGate {
  explicit ClampedSwishGate(const Activation& activation)
      : swish(activation),
        gate_max(Splat(activation.gate_max)),
        value_min(Splat(activation.value_min)),
        value_max(Splat(activation.value_max)),
        value_offset(Splat(activation.value_offset)) {}
  GLUFUSE_INLINE Floats operator()(Floats gate, Floats value) const {
    // As a Clip without a lower limit does, so that minus infinity gives zero.
    return swish(AtMost(AtLeast(gate, Splat(-__FLT_MAX__)), gate_max),
                 AtMost(AtLeast(value, value_min), value_max) + value_offset);
  }
  SwishGate swish;
  Floats gate_max, value_min, value_max, value_offset;
};

struct ReluGate {
  GLUFUSE_INLINE Floats operator()(Floats gate, Floats value) const {
    return AtLeast(gate, Floats{}) * value;
  }
};

struct GeluGate {
  GLUFUSE_INLINE Floats operator()(Floats gate, Floats value) const {
    // log2 of the normal distribution's tail, fitted for an absolute error of 4.9e-8 in the tail
    // itself. It falls without bound, so huge gates need no case of their own.
    constexpr float kFit[] = {-1.0f,           -1.1511097f,    -0.459156215f,
                              -0.0526865683f,  0.00737689668f, -0.000399084034f,
                              -7.16558206e-5f, 1.47316177e-5f, -7.96066502e-7f};
    const Floats tail = Exp2(Polynomial(Abs(gate), kFit));
    return gate * (gate > 0 ? 1 - tail : tail) * value;
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
struct TanhGeluGate {
  GLUFUSE_INLINE Floats operator()(Floats gate, Floats value) const {
    constexpr double kLinear = -2 * 0.7978845608028654 * kLog2e;
    constexpr float kSlope[] = {float(kLinear), float(kLinear * 0.044715)};
    return DivideByOnePlusExp2(gate, gate * Polynomial(gate * gate, kSlope)) * value;
  }
};

template <class Body>
GLUFUSE_INLINE void WithGate(const Activation& activation, Body body) {
  switch (activation.gate) {
    case Gate::kNone:
      return;
    case Gate::kSwish:
      return body(SwishGate(activation));
    case Gate::kClampedSwish:
      return body(ClampedSwishGate(activation));
    case Gate::kRelu:
      return body(ReluGate{});
    case Gate::kGelu:
      return body(GeluGate{});
    case Gate::kTanhGelu:
      return body(TanhGeluGate{});
  }
}

}  // namespace
}  // namespace glufuse
