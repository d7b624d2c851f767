// The one table of activations. The GLUs, the projections and the convolutions all read it.
//
// To add an activation X, add a row for it and a function MakeX below. No other C++ file changes.
// passes/glufuse/families/activation/table.py has the same rows.
#pragma once

#include "kernels/kernels.h"

// clang-format off
#define GLUFUSE_ACTIVATIONS(ROW)                                                                  \
  ROW(None, .name = "none")                                                                       \
  ROW(Swish, .name = "Swish", .parameters = {"alpha"}, .glu = "SwiGLU", .scratch_per_element = 12)\
  ROW(ClampedSwish, .name = "ClampedSwish",                                                       \
      .parameters = {"alpha", "gate_max", "value_min", "value_max", "value_offset"},              \
      .glu = "ClampedSwiGLU", .scratch_per_element = 12, .needs_value = true)                     \
  ROW(Relu, .name = "ReLU", .glu = "ReGLU", .scratch_per_element = 12)                            \
  ROW(Gelu, .name = "GELU", .glu = "GeGLU", .scratch_per_element = 8, .is_exact_gelu = true)      \
  ROW(TanhGelu, .name = "TanhGELU", .glu = "TanhGeGLU", .scratch_per_element = 8)                 \
  ROW(Clip, .name = "Clip", .parameters = {"low", "high"})                                        \
  ROW(HardSwish, .name = "HardSwish")                                                             \
  ROW(Sigmoid, .name = "Sigmoid")                                                                 \
  ROW(LeakyRelu, .name = "LeakyReLU", .parameters = {"alpha"}, .has_float_attributes = true)      \
  ROW(HardSigmoid, .name = "HardSigmoid", .parameters = {"alpha", "beta"},                        \
      .has_float_attributes = true)
// clang-format on

namespace glufuse {

constexpr size_t kMaxActivationParams = 5;

struct ActivationInfo {
  // The value of a node's attribute `activation`.
  const char* name;
  // The node's attributes that hold the parameters, each a float32 scalar tensor.
  const char* parameters[kMaxActivationParams] = {};
  // Whether they are plain float attributes instead, as those of ONNX's op of that name are.
  bool has_float_attributes = false;
  // Unless this is empty, the activation also has the ops <glu> and Packed<glu>.
  const char* glu = "";
  // The workspace that those ops require for each element of a 16-bit tile, in bytes.
  size_t scratch_per_element = 0;
  // Whether it is a function of both the gate and the value, and so exists only in gated form.
  bool needs_value = false;
  // Whether ONNX Runtime replaces it by an approximation under a session option.
  bool is_exact_gelu = false;
};

#define GLUFUSE_ROW(id, ...) k##id,
enum class ActivationKind { GLUFUSE_ACTIVATIONS(GLUFUSE_ROW) };
#undef GLUFUSE_ROW

// Indexed by ActivationKind.
#define GLUFUSE_ROW(id, ...) {__VA_ARGS__},
constexpr ActivationInfo kActivations[] = {GLUFUSE_ACTIVATIONS(GLUFUSE_ROW)};
#undef GLUFUSE_ROW

// The values of an activation's parameters, in the order of its row.
using ActivationParams = float[kMaxActivationParams];

struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  ActivationParams params = {};
};

}  // namespace glufuse

// Only the code that is compiled for an instruction set sees the rest.
#ifdef GLUFUSE_ISA_HEADER
#include "kernels/math.h"

namespace glufuse {
namespace {

// MakeX prepares the constants of activation X, and returns its function of one vector. If the row
// has needs_value, that function takes a vector of gates and a vector of values instead.

GLUFUSE_INLINE auto MakeNone(const ActivationParams&) {
  return [](Floats x) GLUFUSE_INLINE_LAMBDA { return x; };
}

GLUFUSE_INLINE auto MakeSwish(const ActivationParams& params) {
  const Floats slope = Splat(float(-kLog2e * params[0]));
  return [=](Floats x) GLUFUSE_INLINE_LAMBDA { return DivideByOnePlusExp2(x, x * slope); };
}

GLUFUSE_INLINE auto MakeClampedSwish(const ActivationParams& params) {
  const auto swish = MakeSwish(params);
  const Floats gate_max = Splat(params[1]), value_min = Splat(params[2]);
  const Floats value_max = Splat(params[3]), value_offset = Splat(params[4]);
  return [=](Floats gate, Floats value) GLUFUSE_INLINE_LAMBDA {
    // A Clip without a lower limit uses the lowest float, so a gate of minus infinity gives zero.
    return swish(AtMost(AtLeast(gate, Splat(-__FLT_MAX__)), gate_max)) *
           (AtMost(AtLeast(value, value_min), value_max) + value_offset);
  };
}

GLUFUSE_INLINE auto MakeRelu(const ActivationParams&) {
  return [](Floats x) GLUFUSE_INLINE_LAMBDA { return AtLeast(x, Floats{}); };
}

GLUFUSE_INLINE auto MakeGelu(const ActivationParams&) {
  return [](Floats x) GLUFUSE_INLINE_LAMBDA {
    // The polynomial is log2 of the normal distribution's tail, fitted for an absolute error of
    // 4.9e-8 in the tail itself. It falls without bound, so huge inputs need no case of their own.
    constexpr float kFit[] = {-1.0f,           -1.1511097f,    -0.459156215f,
                              -0.0526865683f,  0.00737689668f, -0.000399084034f,
                              -7.16558206e-5f, 1.47316177e-5f, -7.96066502e-7f};
    const Floats tail = Exp2(Polynomial(Abs(x), kFit));
    return x * (x > 0 ? 1 - tail : tail);
  };
}

GLUFUSE_INLINE auto MakeTanhGelu(const ActivationParams&) {
  return [](Floats x) GLUFUSE_INLINE_LAMBDA {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    constexpr double kLinear = -2 * 0.7978845608028654 * kLog2e;
    constexpr float kSlope[] = {float(kLinear), float(kLinear * 0.044715)};
    return DivideByOnePlusExp2(x, x * Polynomial(x * x, kSlope));
  };
}

GLUFUSE_INLINE auto MakeClip(const ActivationParams& params) {
  const Floats low = Splat(params[0]), high = Splat(params[1]);
  return [=](Floats x) GLUFUSE_INLINE_LAMBDA { return AtMost(AtLeast(x, low), high); };
}

GLUFUSE_INLINE auto MakeHardSwish(const ActivationParams&) {
  return [](Floats x) GLUFUSE_INLINE_LAMBDA {
    return x * AtMost(AtLeast(Fma(x, Splat(1.0f / 6), Splat(0.5f)), Floats{}), Splat(1));
  };
}

GLUFUSE_INLINE auto MakeSigmoid(const ActivationParams&) {
  return [](Floats x) GLUFUSE_INLINE_LAMBDA {
    // Exp2 does not pass a NaN on.
    return x != x ? x : DivideByOnePlusExp2(Splat(1), x * float(-kLog2e));
  };
}

// PRelu is this with a slope for each channel.
GLUFUSE_INLINE Floats Leak(Floats x, Floats slopes) { return x < 0 ? x * slopes : x; }

GLUFUSE_INLINE auto MakeLeakyRelu(const ActivationParams& params) {
  const Floats slope = Splat(params[0]);
  return [=](Floats x) GLUFUSE_INLINE_LAMBDA { return Leak(x, slope); };
}

GLUFUSE_INLINE auto MakeHardSigmoid(const ActivationParams& params) {
  const Floats slope = Splat(params[0]), offset = Splat(params[1]);
  return [=](Floats x) GLUFUSE_INLINE_LAMBDA {
    return AtMost(AtLeast(Fma(x, slope, offset), Floats{}), Splat(1));
  };
}

// Calls body(row, function), where row::value is the activation's index in kActivations.
template <class Body>
GLUFUSE_INLINE void WithActivationRow(const Activation& activation, Body body) {
  switch (activation.kind) {
#define GLUFUSE_ROW(id, ...)                                                     \
  case ActivationKind::k##id:                                                    \
    return body(std::integral_constant<size_t, size_t(ActivationKind::k##id)>{}, \
                Make##id(activation.params));
    GLUFUSE_ACTIVATIONS(GLUFUSE_ROW)
#undef GLUFUSE_ROW
  }
}

// Calls body with the function of one vector. The activation must not need a value.
template <class Body>
GLUFUSE_INLINE void WithActivation(const Activation& activation, Body body) {
  WithActivationRow(activation,
                    [&](auto row, [[maybe_unused]] auto function) GLUFUSE_INLINE_LAMBDA {
                      if constexpr (!kActivations[decltype(row)::value].needs_value) body(function);
                    });
}

// Calls body with the function of a gate and a value. With OnlyGlus the activation must have a GLU
// op, and body is not compiled for the others.
template <bool OnlyGlus = false, class Body>
GLUFUSE_INLINE void WithGatedActivation(const Activation& activation, Body body) {
  WithActivationRow(activation,
                    [&](auto row, [[maybe_unused]] auto function) GLUFUSE_INLINE_LAMBDA {
                      constexpr size_t kRow = decltype(row)::value;
                      if constexpr (!OnlyGlus || kActivations[kRow].glu[0] != '\0') {
                        if constexpr (kActivations[kRow].needs_value) {
                          body(function);
                        } else {
                          body([=](Floats gate, Floats value)
                                   GLUFUSE_INLINE_LAMBDA { return function(gate) * value; });
                        }
                      }
                    });
}

}  // namespace
}  // namespace glufuse
#endif
