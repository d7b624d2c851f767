// 8-bit rows times a 4-bit panel. Compiled once for each kind of dot product instruction.
#include "kernels/panels.h"

namespace glufuse {
namespace {

constexpr size_t kGroupVectors = kGroupDepth / kLanes;
constexpr size_t kGroupBytes = FourBitChunk::kStepBytes * kGroupDepth / kDepthStep;

template <size_t Distance>
struct Swap {
  static constexpr uint32_t At(size_t lane) { return uint32_t(lane ^ Distance); }
};

// Leaves the combination of all lanes in every lane.
template <size_t Distance = kLanes / 2, class Combine>
GLUFUSE_INLINE Ints Reduce(Ints x, Combine combine) {
  x = combine(x, (Ints)Shuffle<Swap<Distance>>((Floats)x, (Floats)x));
  if constexpr (Distance > 1) x = Reduce<Distance / 2>(x, combine);
  return x;
}

// Of each eight values, the four even ones and then the four odd ones.
template <size_t Vector>
struct NibbleOrder {
  static constexpr uint32_t At(size_t lane) {
    const size_t i = Vector * kLanes + lane;
    return uint32_t(i / 8 * 8 + i % 4 * 2 + i / 4 % 2);
  }
};

void Quantize(const float* in, size_t in_stride, size_t rows, Int8Chunk* out, size_t group,
              int implied_zero_point) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const auto larger = [](Ints a, Ints b) GLUFUSE_INLINE_LAMBDA { return a > b ? a : b; };
  const auto plus = [](Ints a, Ints b) GLUFUSE_INLINE_LAMBDA { return a + b; };
  for (size_t row = 0; row < rows; ++row, in += in_stride) {
    Floats x[kGroupVectors];
    // Compared as integers, infinity and NaN are the largest, so they reach the scale.
    Ints largest = {};
    for (size_t v = 0; v < kGroupVectors; v += 2) {
      const Floats low = Load<Floats>(in + v * kLanes), high = Load<Floats>(in + (v + 1) * kLanes);
      x[v] = Shuffle<NibbleOrder<0>>(low, high);
      x[v + 1] = Shuffle<NibbleOrder<1>>(low, high);
      largest = larger(largest, larger((Ints)Abs(low), (Ints)Abs(high)));
    }
    // The floor keeps 127 / range finite.
    const Floats range = AtLeast((Floats)Reduce(largest, larger), Splat(0x1p-118f));
    const Floats factor = 127 / range;
    Ints sum = {};
    for (size_t v = 0; v < kGroupVectors; ++v) {
      const Ints rounded = (Ints)((Words)Fma(x[v], factor, Splat(kRounder)) << 24) >> 24;
      Store(__builtin_convertvector(rounded, Bytes),
            out[row].values + group * kGroupDepth + v * kLanes);
      sum += rounded;
    }
    out[row].scales[group] = range[0] / 127;
    out[row].corrections[group] = Reduce(sum, plus)[0] * -implied_zero_point;
  }
}

constexpr size_t VectorsFor(size_t rows) {
  return rows * kPanelVectors <= kDotRows * kDotVectors ? kPanelVectors : kDotVectors;
}

// The microkernel. The registers hold one group's integer sums; the totals stay in the L1 cache.
template <size_t Rows, bool HasZeroPoints>
__attribute__((noinline)) void MultiplyTile(const FourBitChunk& chunk, const Int8Chunk* rows,
                                            size_t depth, float* totals,
                                            Lookahead& shared_lookahead) {
  constexpr size_t kVectors = VectorsFor(Rows);
  Lookahead lookahead = shared_lookahead;
  for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
    for (size_t k = 0; k < depth; k += kGroupDepth) {
      const size_t group = k / kGroupDepth;
      // Or the compiler copies all the totals to the stack and back around this loop.
      __asm__ volatile("" ::: "memory");
      const auto start = [&](size_t row) GLUFUSE_INLINE_LAMBDA {
        return HasZeroPoints ? Ints{} : Ints{} + rows[row].corrections[group];
      };
      lookahead.Step<kGroupBytes>();
      Ints sums[Rows][kVectors];
      GLUFUSE_UNROLL
      for (size_t row = 0; row < Rows; ++row) {
        GLUFUSE_UNROLL
        for (size_t v = 0; v < kVectors; ++v) sums[row][v] = DotBegin(start(row));
      }
      GLUFUSE_UNROLL
      for (size_t quad = 0; quad < kGroupDepth / 4; ++quad) {
        Words w[kVectors];
        GLUFUSE_UNROLL
        for (size_t v = 0; v < kVectors; ++v) {
          const Words nibbles = chunk.Nibbles(k + quad / 2 * kDepthStep, first + v * kLanes);
          w[v] = (nibbles >> (quad % 2 * 4)) & 0x0f0f0f0f;
        }
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row) {
          const Ints x = Ints{} + Load<int32_t>(rows[row].values + k + 4 * quad);
          GLUFUSE_UNROLL
          for (size_t v = 0; v < kVectors; ++v) sums[row][v] = Dot(sums[row][v], w[v], x);
        }
      }
      GLUFUSE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        const size_t column = first + v * kLanes;
        const Floats scales = chunk.Scales(k, column);
        const Floats zeros = HasZeroPoints ? ToFloats((Ints)chunk.ZeroPoints(k, column)) : Floats{};
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row) {
          Floats sum = ToFloats(DotEnd(sums[row][v], start(row)));
          if constexpr (HasZeroPoints) {
            sum = Fma(zeros, ToFloats(Ints{} + rows[row].corrections[group]), sum);
          }
          float* total = totals + row * kPanelColumns + column;
          Store(Fma(sum, scales * rows[row].scales[group], Load<Floats>(total)), total);
        }
      }
    }
  }
  shared_lookahead = lookahead;
}

template <bool HasZeroPoints>
void MultiplyAs(const Product& product) {
  const size_t rows = product.row_count;
  const size_t tiles = (rows + kDotRows - 1) / kDotRows;
  Lookahead lookahead(product, kGroupBytes, tiles * kPanelVectors / VectorsFor(rows));
  if (!product.accumulate) __builtin_memset(product.sums, 0, rows * kPanelColumns * sizeof(float));
  for (size_t done = 0; done < product.depth; done += kChunkDepth) {
    const size_t depth = Least(kChunkDepth, product.depth - done);
    const FourBitChunk chunk(product.panel, product.begin + done, depth);
    const auto* values = static_cast<const Int8Chunk*>(RowsAt(product, done));
    const Completion completion = done + depth < product.depth ? Completion{} : product.completion;
    for (size_t row = 0; row < rows; row += kDotRows) {
      const size_t count = Least(kDotRows, rows - row);
      WithCount<kDotRows>(count, [&](auto constant) {
        MultiplyTile<decltype(constant)::value, HasZeroPoints>(
            chunk, values + row, depth, product.sums + row * kPanelColumns, lookahead);
      });
      if (completion.call) completion.call(completion.context, row, count);
    }
  }
}

}  // namespace

extern const IntegerKernels GLUFUSE_TABLE = {Quantize, MultiplyAs<false>, MultiplyAs<true>};

}  // namespace glufuse
