// Normalizes rows, and copies a product's input rows into chunks of float32.
#pragma once

#include "kernels/gemm/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

void Widen(Type type, const void* in, float* out, size_t count) {
  WithFormat(type, [=](auto format) {
    using Format = decltype(format);
    WidenAs<Format>(static_cast<const typename Format::Element*>(in), out, count);
  });
}

// Sums over a row, where add(sum, x) adds a vector's term. Lanes past the end hold `neutral`.
template <class Add>
GLUFUSE_INLINE float SumOf(const float* in, size_t count, float neutral, Add add) {
  constexpr size_t kChains = 4;
  Floats sums[kChains] = {};
  size_t done = 0;
  for (; done + kChains * kLanes <= count; done += kChains * kLanes) {
    GLUFUSE_UNROLL
    for (size_t chain = 0; chain < kChains; ++chain) {
      sums[chain] = add(sums[chain], Load<Floats>(in + done + chain * kLanes));
    }
  }
  ForEachVector(count - done, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const Floats x = Read<Float32>(in + done + i, lanes);
    sums[0] = add(sums[0], LaneNumbers() < int32_t(lanes) ? x : Splat(neutral));
  });
  const Floats all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) total += all[lane];
  return total;
}

// The variance takes a pass of its own, so that it stays accurate when the mean is large.
RowStatistics Statistics(const float* row, size_t count, const Normalization& normalization) {
  const float mean = normalization.bias ? SumOf(row, count, 0, kPlus) / float(count) : 0;
  const auto add = [=](Floats sum, Floats x) { return Fma(x - mean, x - mean, sum); };
  const float squares = SumOf(row, count, mean, add);
  return {mean, 1 / __builtin_sqrtf(squares / float(count) + normalization.epsilon)};
}

void Normalize(float* row, size_t count, const Normalization& normalization) {
  const RowStatistics found = Statistics(row, count, normalization);
  const float *weights = normalization.weights, *bias = normalization.bias;
  ForEachVector(count, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const Floats x = (Read<Float32>(row + i, lanes) - found.mean) * found.factor;
    Write<Float32>(Fma(x, Read<Float32>(weights + i, lanes), Read<Float32>(bias + i, lanes)),
                   row + i, lanes);
  });
}

template <class Format, bool Scales, bool Centers = false>
void CopyRowsAs(const ChunkSource source, FloatChunk* chunks) {
  const size_t vectors = (source.count + kLanes - 1) / kLanes;
  for (size_t row = 0; row < source.rows; ++row) {
    const auto* in =
        static_cast<const typename Format::Element*>(source.data) + row * source.stride;
    float* out = chunks[row].values;
    const Floats factor = Splat(Scales ? source.factors[row] : 1);
    [[maybe_unused]] const Floats mean = Splat(Centers ? source.means[row] : 0);
    ForEachVector(source.count, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      Floats x = Read<Format>(in + i, lanes);
      if constexpr (Centers) {
        x = Fma((x - mean) * factor, Read<Float32>(source.weights + i, lanes),
                Read<Float32>(source.bias + i, lanes));
      } else if constexpr (Scales) {
        x = x * factor * Read<Float32>(source.weights + i, lanes);
      }
      Store(x, out + i);
    });
    for (size_t i = vectors * kLanes; i % kGroupSize; i += kLanes) Store(Floats{}, out + i);
  }
}

void CopyRows(const ChunkSource& source, FloatChunk* chunks) {
  if (source.bias) return CopyRowsAs<Float32, true, true>(source, chunks);
  if (source.weights) return CopyRowsAs<Float32, true>(source, chunks);
  WithFormat(source.type,
             [&](auto format) { CopyRowsAs<decltype(format), false>(source, chunks); });
}

}  // namespace
}  // namespace glufuse
