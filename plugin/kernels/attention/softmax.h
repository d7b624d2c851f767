// The streaming softmax, which takes a row's scores one tile at a time.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/math.h"

namespace glufuse {
namespace {

// Returns exp(score - maximum), or exactly zero below 2^-120. So a hidden key changes no bit, and
// no weight is subnormal, which some processors multiply very slowly.
GLUFUSE_INLINE Floats Weight(Floats score, Floats maximum) {
  const Floats t = (score - maximum) * float(kLog2e);
  return t < -120 ? Floats{} : Exp2InRange(t);
}

GLUFUSE_INLINE Floats Tanh(Floats x) {
  // Near zero the quotient would lose bits, which a softcap of 50 magnifies. A series is used
  // there.
  constexpr float kSeries[] = {1, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835};
  const Floats far = 1 - DivideByOnePlusExp2(Splat(2), x * float(2 * kLog2e));
  return Abs(x) > 0.3f ? far : x * Polynomial(x * x, kSeries);
}

void Softcap(const Scores& scores, float limit) {
  const size_t lines = scores.queries_are_rows ? scores.rows : scores.keys;
  const size_t length = scores.queries_are_rows ? scores.keys : scores.rows;
  for (size_t line = 0; line < lines; ++line) {
    float* values = scores.values + line * scores.stride;
    for (size_t i = 0; i < length; i += kLanes) {
      Store(limit * Tanh(Load<Floats>(values + i)), values + i);
    }
  }
}

void SoftmaxFew(const Scores& scores, RunningSoftmax& running) {
  const size_t keys = scores.keys;
  for (size_t row = 0; row < scores.rows; ++row) {
    float* values = scores.values + row * scores.stride;
    const Floats earlier = Splat(running.maxima[row]);
    Floats maximum = earlier, sum = {};
    ForEachVector(keys, [&](size_t key, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      Floats x = Load<Floats>(values + key);
      if (lanes < kLanes) {
        x = LaneNumbers() < int32_t(lanes) ? x : Splat(-__builtin_inff());
        Store(x, values + key);
      }
      maximum = Max(x, maximum);
    });
    maximum = Reduce(maximum, Max);
    for (size_t key = 0; key < keys; key += kLanes) {
      const Floats weight = Weight(Load<Floats>(values + key), maximum);
      Store(weight, values + key);
      sum += weight;
    }
    running.maxima[row] = maximum[0];
    running.decays[row] = Weight(earlier, maximum)[0];
    running.sums[row] = running.sums[row] * running.decays[row] + Reduce(sum, kPlus)[0];
  }
}

void SoftmaxMany(const Scores& scores, RunningSoftmax& running) {
  constexpr size_t kChains = 4;
  const size_t keys = scores.keys, stride = scores.stride;
  for (size_t row = 0; row < scores.rows; row += kLanes) {
    float* values = scores.values + row;
    const Floats earlier = Load<Floats>(running.maxima + row);
    Floats chains[kChains] = {earlier, earlier, earlier, earlier};
    size_t key = 0;
    for (; key + kChains <= keys; key += kChains) {
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kChains; ++i) {
        chains[i] = Max(Load<Floats>(values + (key + i) * stride), chains[i]);
      }
    }
    Floats maximum = Max(Max(chains[0], chains[1]), Max(chains[2], chains[3])), sum = {};
    for (; key < keys; ++key) maximum = Max(Load<Floats>(values + key * stride), maximum);
    for (key = 0; key < keys; ++key) {
      const Floats weight = Weight(Load<Floats>(values + key * stride), maximum);
      Store(weight, values + key * stride);
      sum += weight;
    }
    const Floats decay = Weight(earlier, maximum);
    Store(maximum, running.maxima + row);
    Store(decay, running.decays + row);
    Store(Fma(Load<Floats>(running.sums + row), decay, sum), running.sums + row);
  }
}

void Softmax(const Scores& scores, RunningSoftmax& running) {
  (scores.queries_are_rows ? SoftmaxFew : SoftmaxMany)(scores, running);
}

}  // namespace
}  // namespace glufuse
