// 8-bit rows times a panel of 4- or 8-bit codes.
#pragma once

#include "kernels/gemm/panels.h"

namespace glufuse {
namespace {

// Of each eight values, the four even ones and then the four odd ones.
template <size_t Vector>
struct NibbleOrder {
  static constexpr uint32_t At(size_t lane) {
    const size_t i = Vector * kLanes + lane;
    return uint32_t(i / 8 * 8 + i % 4 * 2 + i / 4 % 2);
  }
};

// What a row's corrections take each weight to be less. It suits 4 bits without zero points.
constexpr int kCorrectedZero = 8;

template <size_t Group>
GLUFUSE_INLINE void QuantizeGroup(const Floats* x, Int8Chunk<Group>& out, size_t k) {
  Ints largest = {};
  for (size_t v = 0; v < Group / kLanes; ++v) largest = kLarger(largest, (Ints)Abs(x[v]));
  // Infinity and NaN reach the scale. The floor keeps 127 / range finite.
  const Floats range = AtLeast((Floats)Reduce(largest, kLarger), Splat(0x1p-118f));
  const Floats factor = 127 / range;
  Ints sum = {};
  for (size_t v = 0; v < Group / kLanes; ++v) {
    const Ints rounded = (Ints)((Words)Fma(x[v], factor, Splat(kRounder)) << 24) >> 24;
    Store8((Words)rounded, out.values + k + v * kLanes);
    sum += rounded;
  }
  out.scales[k / Group] = range[0] / 127;
  out.corrections[k / Group] = Reduce(sum, kPlus)[0] * -kCorrectedZero;
}

template <size_t Group>
void Quantize(const float* in, size_t in_stride, size_t rows, void* chunks, size_t k) {
  for (size_t row = 0; row < rows; ++row, in += in_stride) {
    Floats x[kGroupDepth / kLanes];
    for (size_t v = 0; v < kGroupDepth / kLanes; v += 2) {
      const Floats low = Load<Floats>(in + v * kLanes), high = Load<Floats>(in + (v + 1) * kLanes);
      x[v] = Shuffle<NibbleOrder<0>>(low, high);
      x[v + 1] = Shuffle<NibbleOrder<1>>(low, high);
    }
    for (size_t done = 0; done < kGroupDepth; done += Group) {
      QuantizeGroup(x + done / kLanes, static_cast<Int8Chunk<Group>*>(chunks)[row], k + done);
    }
  }
}

constexpr size_t DotVectorsFor(size_t rows) {
  return rows * kPanelVectors <= kDotRows * kDotVectors ? kPanelVectors : kDotVectors;
}

#ifdef GLUFUSE_DOT_BYTE_OFFSET
constexpr bool kDotTakesBytes = true;
constexpr int kByteOffset = GLUFUSE_DOT_BYTE_OFFSET;
#else
constexpr bool kDotTakesBytes = false;
constexpr int kByteOffset = 0;
#endif

// One group's sums for a tile. `start(row)` is what they are added to, and `weights(k, half,
// column)` gives the four even or odd ones of eight depths.
template <size_t Group, size_t Rows, size_t Vectors, class Start, class Weights>
GLUFUSE_INLINE void DotGroup(Ints (&sums)[Rows][Vectors], const Int8Chunk<Group>* rows, size_t k,
                             Start start, Weights weights) {
  GLUFUSE_UNROLL
  for (size_t row = 0; row < Rows; ++row) {
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[row][v] = DotBegin(start(row, v));
  }
  GLUFUSE_UNROLL
  for (size_t quad = 0; quad < Group / 4; ++quad) {
    Words w[Vectors];
    GLUFUSE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      w[v] = InRegister(weights(k + quad / 2 * kDepthStep, quad % 2, v * kLanes));
    }
    GLUFUSE_UNROLL
    for (size_t row = 0; row < Rows; ++row) {
      const Ints x = Ints{} + Load<int32_t>(rows[row].values + k + 4 * quad);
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

template <size_t Bits, size_t Group, bool HasZeroPoints>
using CodeChunk = BlockChunk<Bits, Group, std::conditional_t<HasZeroPoints, uint32_t, void>>;

// The microkernel. The registers hold one group's integer sums; the totals stay in the L1 cache.
template <size_t Bits, size_t Group, bool HasZeroPoints, size_t Rows>
__attribute__((noinline)) void DotTile(const CodeChunk<Bits, Group, HasZeroPoints>& chunk,
                                       const Int8Chunk<Group>* rows, size_t depth, float* totals,
                                       Lookahead& shared_lookahead) {
  constexpr size_t kVectors = DotVectorsFor(Rows);
  constexpr int kOffset = Bits == 8 ? kByteOffset : 0;
  constexpr int kImpliedZero = HasZeroPoints ? 0 : (1 << (Bits - 1)) - kOffset;
  Lookahead lookahead = shared_lookahead;
  for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
    for (size_t k = 0; k < depth; k += Group) {
      const size_t group = k / Group;
      // Or the compiler copies all the totals to the stack and back around this loop.
      __asm__ volatile("" ::: "memory");
      // Among many tiles, each has little to prefetch.
      if (Rows == kDotRows && lookahead.stride() <= 2 * kCacheLine) {
        lookahead.Step<2 * kCacheLine>();
      } else {
        lookahead.Step<Group * kPanelColumns * Bits / 8>();
      }
      const auto corrected = [&](size_t row, size_t) GLUFUSE_INLINE_LAMBDA {
        return (Ints{} + rows[row].corrections[group]) * (kImpliedZero / kCorrectedZero);
      };
      const auto nibbles = [&](auto shift) GLUFUSE_INLINE_LAMBDA {
        return [&, shift](size_t at, size_t half, size_t column) GLUFUSE_INLINE_LAMBDA {
          return (chunk.Codes(at, half, first + column) >> uint32_t(shift(half))) & 0x0f0f0f0f;
        };
      };
      Ints sums[Rows][kVectors];
      if constexpr (Bits == 4) {
        DotGroup(sums, rows, k, corrected, nibbles([](size_t half) { return 4 * half; }));
      } else if constexpr (kDotTakesBytes) {
        DotGroup(sums, rows, k, corrected,
                 [&](size_t at, size_t half, size_t column) GLUFUSE_INLINE_LAMBDA {
                   return chunk.Codes(at, half, first + column) ^ (kOffset * 0x01010101u);
                 });
      } else {
        // Whole bytes would saturate Dot's 16-bit sums.
        Ints high[Rows][kVectors];
        DotGroup(
            high, rows, k, [](size_t, size_t) { return Ints{}; },
            nibbles([](size_t) { return 4; }));
        // Or the compiler saves all that the first half has loaded on the stack.
        __asm__ volatile("" ::: "memory");
        const auto start = [&](size_t row, size_t v) GLUFUSE_INLINE_LAMBDA {
          return high[row][v] * 16 + corrected(row, v);
        };
        DotGroup(sums, rows, k, start, nibbles([](size_t) { return 0; }));
      }
      GLUFUSE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        const size_t column = first + v * kLanes;
        const Floats scales = chunk.Scales(k, column);
        const Ints zero_points =
            HasZeroPoints ? (Ints)chunk.ZeroPoints(k, column) - kOffset : Ints{};
        const Floats zeros = ToFloats(zero_points) * (1.0f / kCorrectedZero);
        GLUFUSE_UNROLL
        for (size_t row = 0; row < Rows; ++row) {
          Floats sum = ToFloats(sums[row][v]);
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

template <size_t Bits, size_t Group, bool HasZeroPoints>
void MultiplyCodesAs(const Product& product) {
  constexpr bool kIsCommon = Group == kGroupDepth && (Bits == 4 || kDotTakesBytes);
  const size_t rows = product.row_count;
  const size_t tiles = (rows + kDotRows - 1) / kDotRows;
  Lookahead lookahead(product, Group * kPanelColumns * Bits / 8,
                      tiles * kPanelVectors / DotVectorsFor(rows));
  if (!product.accumulate) __builtin_memset(product.sums, 0, rows * kPanelColumns * sizeof(float));
  for (size_t done = 0; done < product.depth; done += kChunkDepth) {
    const size_t depth = Least(kChunkDepth, product.depth - done);
    const CodeChunk<Bits, Group, HasZeroPoints> chunk(product.panel, product.begin + done, depth);
    const auto* values = static_cast<const Int8Chunk<Group>*>(RowsAt(product, done));
    const Completion completion = done + depth < product.depth ? Completion{} : product.completion;
    for (size_t row = 0, count; row < rows; row += count) {
      count = WithHeight<kDotRows, kIsCommon>(rows - row, [&](auto constant) {
        DotTile<Bits, Group, HasZeroPoints, decltype(constant)::value>(
            chunk, values + row, depth, product.sums + row * kPanelColumns, lookahead);
      });
      if (completion.call) completion.call(completion.context, row, count);
    }
  }
}

// Fine groups are rare, so they have no code of their own for implied zero points.
template <size_t Bits, size_t Group>
void MultiplyCodes(const Product& product) {
  if (product.panel.zero_points) return MultiplyCodesAs<Bits, Group, true>(product);
  MultiplyCodesAs<Bits, Group, Group == kFineGroupDepth>(product);
}

template <size_t Group>
constexpr Int8Kernels kInt8Kernels = {Quantize<Group>, MultiplyCodes<4, Group>,
                                      MultiplyCodes<8, Group>};

}  // namespace
}  // namespace glufuse
