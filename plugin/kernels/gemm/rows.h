// Copies a product's input rows into chunks of float32.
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

float SumSquares(const float* in, size_t count) {
  constexpr size_t kChains = 4;
  Floats sums[kChains] = {};
  size_t done = 0;
  for (; done + kChains * kLanes <= count; done += kChains * kLanes) {
    GLUFUSE_UNROLL
    for (size_t chain = 0; chain < kChains; ++chain) {
      const Floats x = Load<Floats>(in + done + chain * kLanes);
      sums[chain] = Fma(x, x, sums[chain]);
    }
  }
  ForEachVector(count - done, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const Floats x = Read<Float32>(in + done + i, lanes);
    sums[0] = Fma(x, x, sums[0]);
  });
  const Floats all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) total += all[lane];
  return total;
}

template <class Format, bool Scales>
void CopyRowsAs(const ChunkSource source, FloatChunk* chunks) {
  const size_t vectors = (source.count + kLanes - 1) / kLanes;
  for (size_t row = 0; row < source.rows; ++row) {
    const auto* in =
        static_cast<const typename Format::Element*>(source.data) + row * source.stride;
    float* out = chunks[row].values;
    const Floats factor = Splat(Scales ? source.factors[row] : 1);
    ForEachVector(source.count, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      Floats x = Read<Format>(in + i, lanes);
      if constexpr (Scales) x = x * factor * Read<Float32>(source.weights + i, lanes);
      Store(x, out + i);
    });
    for (size_t i = vectors * kLanes; i % kGroupSize; i += kLanes) Store(Floats{}, out + i);
  }
}

void CopyRows(const ChunkSource& source, FloatChunk* chunks) {
  if (source.weights) return CopyRowsAs<Float32, true>(source, chunks);
  WithFormat(source.type,
             [&](auto format) { CopyRowsAs<decltype(format), false>(source, chunks); });
}

}  // namespace
}  // namespace glufuse
