// 8-bit rows times a panel of 4- or 8-bit codes.
#pragma once

#include "kernels/gemm/dot_groups.h"

namespace glufuse {
namespace {

// A row's corrections assume this zero point for every weight. It is the one that 4-bit weights
// have by default.
constexpr int kCorrectedZero = 8;

template <size_t Group>
GLUFUSE_INLINE void QuantizeGroup(const Floats* x, Int8Chunk<Group>& out, size_t k) {
  Ints largest = {};
  for (size_t v = 0; v < Group / kLanes; ++v) largest = kMaxBits(largest, (Ints)Abs(x[v]));
  // Infinity and NaN are passed on in the scale. The lower limit keeps 127 / range finite.
  const Floats range = AtLeast((Floats)Reduce(largest, kMaxBits), Splat(0x1p-118f));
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
    Floats x[kGroupSize / kLanes];
    LoadInNibbleOrder(in, x);
    for (size_t done = 0; done < kGroupSize; done += Group) {
      QuantizeGroup(x + done / kLanes, static_cast<Int8Chunk<Group>*>(chunks)[row], k + done);
    }
  }
}

constexpr size_t DotVectorsFor(size_t rows) {
  return rows * kPanelVectors <= kDotRows * kDotVectors ? kPanelVectors : kDotVectors;
}

template <size_t Bits, size_t Group, bool HasZeroPoints>
using CodeChunk = BlockChunk<Bits, Group, std::conditional_t<HasZeroPoints, uint32_t, void>>;

// The microkernel. The registers hold one group's integer sums; the totals stay in the L1 cache.
template <size_t Bits, size_t Group, bool HasZeroPoints, size_t Rows>
__attribute__((noinline)) void DotTile(const CodeChunk<Bits, Group, HasZeroPoints>& chunk,
                                       const Int8Chunk<Group>* rows, size_t k_count, float* totals,
                                       WeightPrefetcher& shared_prefetcher) {
  constexpr size_t kVectors = DotVectorsFor(Rows);
  constexpr int kOffset = kCodeOffset<Bits>;
  constexpr int kImpliedZero = HasZeroPoints ? 0 : (1 << (Bits - 1)) - kOffset;
  constexpr size_t kGroupBytes = Group * kPanelColumns * Bits / 8;
  // A short tile waits for its weights. It streams 8-bit ones a quarter faster if its prefetches
  // are spread over each group than if they come in a burst.
  constexpr bool kSpreadsPrefetches = Rows < kDotRows;
  // With 16 lanes it is limited by the L2 cache, where a line must not be looked up twice.
  constexpr int kCacheLevel = kLanes == 16 ? 1 : 2;
  WeightPrefetcher prefetcher = shared_prefetcher;
  for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
    for (size_t k = 0; k < k_count; k += Group) {
      const size_t group = k / Group;
      // Without this barrier the compiler copies all the totals to the stack and back around this
      // loop.
      __asm__ volatile("" ::: "memory");
      // With many tiles each has little to prefetch, so fewer prefetch instructions are enough.
      if (Rows == kDotRows && prefetcher.stride() <= 2 * kCacheLine) {
        prefetcher.Step<2 * kCacheLine>();
      } else if (!kSpreadsPrefetches) {
        prefetcher.Step<kGroupBytes>();
      }
      const auto prefetch = [&](size_t part) GLUFUSE_INLINE_LAMBDA {
        if (kSpreadsPrefetches) prefetcher.StepPart<kGroupBytes, kCacheLevel>(part);
      };
      const auto corrected = [&](size_t row, size_t) GLUFUSE_INLINE_LAMBDA {
        return (Ints{} + rows[row].corrections[group]) * (kImpliedZero / kCorrectedZero);
      };
      const auto values = [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows[row].values + k; };
      Ints sums[Rows][kVectors];
      DotCodes<Bits, Group>(sums, chunk, k, first, values, corrected, prefetch);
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
  shared_prefetcher = prefetcher;
}

template <size_t Bits, size_t Group, bool HasZeroPoints>
void MultiplyCodesAs(const Product& product) {
  constexpr bool kIsCommon = Group == kGroupSize && (Bits == 4 || kDotTakesBytes);
  const size_t rows = product.row_count;
  const size_t tiles = (rows + kDotRows - 1) / kDotRows;
  WeightPrefetcher prefetcher(product, Group * kPanelColumns * Bits / 8,
                              tiles * kPanelVectors / DotVectorsFor(rows));
  if (!product.accumulate) __builtin_memset(product.sums, 0, rows * kPanelColumns * sizeof(float));
  for (size_t done = 0; done < product.k_count; done += kChunkK) {
    const size_t k_count = Min(kChunkK, product.k_count - done);
    const CodeChunk<Bits, Group, HasZeroPoints> chunk(product.panel, product.k_begin + done,
                                                      k_count);
    const auto* values = static_cast<const Int8Chunk<Group>*>(RowsAt(product, done));
    const TileCallback on_tile_done =
        done + k_count < product.k_count ? TileCallback{} : product.on_tile_done;
    for (size_t row = 0, count; row < rows; row += count) {
      count = WithConstant<kDotRows, kIsCommon>(rows - row, [&](auto constant) {
        DotTile<Bits, Group, HasZeroPoints, decltype(constant)::value>(
            chunk, values + row, k_count, product.sums + row * kPanelColumns, prefetcher);
      });
      if (on_tile_done.call) on_tile_done.call(on_tile_done.context, row, count);
    }
  }
}

// Fine groups are rare, so they have no separate code for weights without zero points.
template <size_t Bits, size_t Group>
void MultiplyCodes(const Product& product) {
  if (product.panel.zero_points) return MultiplyCodesAs<Bits, Group, true>(product);
  MultiplyCodesAs<Bits, Group, Group == kFineGroupSize>(product);
}

template <size_t Group>
constexpr Int8Kernels kInt8Kernels = {Quantize<Group>, MultiplyCodes<4, Group>,
                                      MultiplyCodes<8, Group>};

}  // namespace
}  // namespace glufuse
