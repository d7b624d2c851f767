// Compiled once for each instruction set.
#include "kernels/linear_attention/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// A register tile has this many sums. Eight keep two FMA units with a latency of four cycles busy.
constexpr size_t kSmallTileSums = kTileRows * kTileVectors >= 16 ? 16 : 8;
constexpr size_t kSmallTileRows = 4;

// Only the last `lanes` of a tile of one vector may be fewer than all.
template <size_t Rows, size_t Vectors>
GLUFUSE_INLINE void MultiplySmallTile(const SmallProduct& product, size_t top, size_t left,
                                      size_t lanes) {
  Floats sums[Rows][Vectors] = {};
  const size_t a_stride = product.a.stride, b_stride = product.b.stride, K = product.K;
  const float *a = product.a.data + top * a_stride, *b = product.b.data + left;
  for (size_t k = 0; k < K; ++k) {
    AddOuterProduct<Rows, Vectors>(
        [&](size_t row, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[row][v]; },
        [&](size_t row) GLUFUSE_INLINE_LAMBDA { return a[row * a_stride + k]; },
        [&](size_t v)
            GLUFUSE_INLINE_LAMBDA { return Read<Float32>(b + k * b_stride + v * kLanes, lanes); });
  }
  const Strided<const float> addend = product.addend;
  const Strided<float> out = product.out;
  const Floats factor = Splat(product.factor);
  GLUFUSE_UNROLL
  for (size_t i = 0; i < Rows * Vectors; ++i) {
    const size_t row = top + i / Vectors, column = left + i % Vectors * kLanes;
    Floats sum = sums[i / Vectors][i % Vectors];
    if (addend.data)
      sum = Fma(Read<Float32>(addend.data + row * addend.stride + column, lanes), factor, sum);
    Write<Float32>(sum, out.data + row * out.stride + column, lanes);
  }
}

// Multiplies as many whole tiles of `Rows` rows as there are from `top` on, and returns the row
// after them.
template <size_t Rows>
size_t MultiplySmallRows(const SmallProduct& product, size_t top) {
  constexpr size_t kVectors = Min(kSmallTileSums / Rows, 8), kWidth = kVectors * kLanes;
  for (; top + Rows <= product.M; top += Rows) {
    for (size_t row = top; product.ahead && row < top + Rows; ++row) {
      const float* own = product.addend.data + row * product.addend.stride;
      for (size_t byte = 0; byte < product.N * sizeof(float); byte += kCacheLine) {
        Prefetch<2>(reinterpret_cast<uintptr_t>(own) + product.ahead + byte);
      }
    }
    size_t left = 0;
    for (; left + kWidth <= product.N; left += kWidth)
      MultiplySmallTile<Rows, kVectors>(product, top, left, kLanes);
    for (; left + kLanes <= product.N; left += kLanes)
      MultiplySmallTile<Rows, 1>(product, top, left, kLanes);
    if (left < product.N) MultiplySmallTile<Rows, 1>(product, top, left, product.N % kLanes);
  }
  return top;
}

void MultiplySmall(const SmallProduct& product) {
  MultiplySmallRows<1>(
      product, MultiplySmallRows<2>(product, MultiplySmallRows<kSmallTileRows>(product, 0)));
}

}  // namespace

extern const LinearAttentionKernels GLUFUSE_TABLE(linear_attention) = {.multiply = MultiplySmall};

}  // namespace glufuse
