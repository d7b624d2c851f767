// The sum of a causal convolution's taps.
#pragma once

#include "kernels/activations.h"
#include "kernels/conv/table.h"

namespace glufuse {
namespace {

void SumTaps(const Activation& activation, const TapSum& sum) {
  WithActivation(activation, [&](const auto function) {
    const size_t taps = sum.taps, stride = sum.weight_stride;
    const float *weights = sum.weights, *bias = sum.bias;
    const bool is_one_channel = sum.is_one_channel;
    float* const out = sum.out;
    ForEachVector(sum.count, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const auto of_channels = [&](const float* first) GLUFUSE_INLINE_LAMBDA {
        return is_one_channel ? Splat(*first) : Read<Float32>(first + i, lanes);
      };
      Floats total = bias ? of_channels(bias) : Floats{};
      for (size_t tap = 0; tap < taps; ++tap) {
        total = Fma(Read<Float32>(sum.inputs[tap] + i, lanes), of_channels(weights + tap * stride),
                    total);
      }
      Write<Float32>(function(total), out + i, lanes);
    });
  });
}

}  // namespace
}  // namespace glufuse
