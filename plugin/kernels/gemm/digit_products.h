// Rows of digits times a panel of 4- or 8-bit codes. The three digits of a value are multiplied
// like three 8-bit rows. That is as accurate as float32, and no weight has to be decoded.
#pragma once

#include "kernels/gemm/digit_pairs.h"

namespace glufuse {
namespace {

constexpr size_t kGroupVectors = kGroupSize / kLanes;
// The largest value of a group becomes this integer, whose digits are 127, 0 and 0.
constexpr float kMaxInteger = 127 << 16;
constexpr float kTopDigit = 1 << 16;

// Each value of a group is rounded as coarsely as its largest. So a group stays in float32 if that
// one is more than kMaxOutlier times the mean magnitude of its chunk, if a quarter of its nonzero
// values would lose 7 bits, or if any would lose 18.
constexpr float kMaxOutlier = 16, kSmallShare = 0x1p-7f, kTinyShare = 0x1p-18f;
// Within this range no scale or scaled sum overflows or underflows. Infinity and NaN lie outside.
constexpr float kMinRange = 0x1p-80f, kMaxRange = 0x1p80f;

GLUFUSE_INLINE bool SuitsDigits(const Floats (&x)[kGroupVectors], float range, float chunk_mean) {
  if (range == 0) return true;
  if (!(range >= kMinRange && range <= kMaxRange && range <= kMaxOutlier * chunk_mean)) {
    return false;
  }
  // A nonzero value counts for the group. A small one counts four times against it, and a tiny one
  // outweighs all the others. A comparison gives -1 where it holds.
  Ints balance = {};
  for (const Floats& values : x) {
    const Ints is_small = Abs(values) < range * kSmallShare;
    const Ints is_tiny = Abs(values) < range * kTinyShare;
    balance += (values != 0) & (1 + 4 * is_small + int(kGroupSize) * is_tiny);
  }
  return Reduce(balance, kPlus)[0] >= 0;
}

// Several large values that all meet small weights round as badly as one does. So a group that adds
// less than kAmpleEffect times its largest value's square must also have a mean share of kMinShare.
constexpr float kAmpleEffect = 3, kMinShare = 0.6f;

// Whether a group adds as much to the result as its largest value would with average weights. If
// not, that value meets small weights, and the rounding that it causes would stand out.
GLUFUSE_INLINE bool OutweighsRounding(const float* values, const float* shares, float range) {
  if (range == 0) return true;
  const float factor = 1 / range;
  Floats effect = {}, with_average_weights = {};
  for (size_t k = 0; k < kGroupSize; k += kLanes) {
    const Floats x = Load<Floats>(values + k) * factor;
    effect = Fma(x * x, Load<Floats>(shares + k), effect);
    with_average_weights = Fma(x, x, with_average_weights);
  }
  const float total = Reduce(effect, kPlus)[0];
  if (total < 1 || total >= kAmpleEffect) return total >= 1;
  return total >= kMinShare * Reduce(with_average_weights, kPlus)[0];
}

GLUFUSE_INLINE void EncodeGroup(float* values, const float* shares, float chunk_mean) {
  Floats x[kGroupVectors];
  LoadInNibbleOrder(values, x);
  Ints largest = {};
  for (const Floats& part : x) largest = kMaxBits(largest, (Ints)Abs(part));
  const float range = ((Floats)Reduce(largest, kMaxBits))[0];
  char* const out = reinterpret_cast<char*>(values);
  char* const mark = out + offsetof(DigitGroup, mark);
  if (!SuitsDigits(x, range, chunk_mean) || !OutweighsRounding(values, shares, range)) {
    if (Load<uint32_t>(mark) == DigitGroup::kMark) Store(__builtin_nanf(""), mark);
    return;
  }
  const float scale = (range == 0 ? 1 : range) / kMaxInteger;
  const Floats factor = Splat(1 / scale);
  Ints high[DigitGroup::kHalves] = {}, whole[DigitGroup::kHalves] = {};
  for (size_t v = 0; v < kGroupVectors; ++v) {
    // Adding 2^23 rounds a smaller magnitude to an integer, and leaves that in the low bits.
    const Ints magnitudes = (Ints)Fma(Abs(x[v]), factor, Splat(0x1p23f)) & 0x7fffff;
    const Ints signs = (Ints)x[v] >> 31, integers = (magnitudes ^ signs) - signs;
    // Adding 128 to each lower byte carries into the next, and flipping that bit subtracts it
    // again.
    const Ints digits = (integers + 0x8080) ^ 0x8080;
    for (size_t digit = 0; digit < DigitGroup::kDigits; ++digit) {
      Store8((Words)digits >> uint32_t(16 - 8 * digit), out + digit * kGroupSize + v * kLanes);
    }
    high[v * kLanes / kFineGroupSize] += digits >> 16;
    whole[v * kLanes / kFineGroupSize] += integers;
  }
  for (size_t half = 0; half < DigitGroup::kHalves; ++half) {
    const size_t place = half * sizeof(int32_t);
    const Ints low = whole[half] - high[half] * (1 << 16);
    Store(Reduce(high[half], kPlus)[0], out + offsetof(DigitGroup, high_sums) + place);
    Store(Reduce(low, kPlus)[0], out + offsetof(DigitGroup, low_sums) + place);
  }
  Store(Reduce(whole[0] + whole[1], kPlus)[0] * -8, out + offsetof(DigitGroup, correction));
  Store(scale, out + offsetof(DigitGroup, scale));
  Store(DigitGroup::kMark, mark);
}

void EncodeDigits(FloatChunk* chunks, size_t rows, size_t count, const float* shares) {
  for (size_t row = 0; row < rows; ++row) {
    float* values = chunks[row].values;
    Floats total = {};
    for (size_t k = 0; k < count; k += kLanes) total += Abs(Load<Floats>(values + k));
    const float mean = Reduce(total, kPlus)[0] / float(count);
    for (size_t k = 0; k < count; k += kGroupSize) EncodeGroup(values + k, shares + k, mean);
  }
}

// Adds the products of the `Group` values from k on, for a group that stayed in float32.
template <size_t Group, class Chunk>
__attribute__((noinline)) void AddFloatGroup(const Chunk& chunk, const float* row, size_t k,
                                             float* totals) {
  // With two chains of sums, half as many additions round after an outlier.
  Floats sums[2][kPanelVectors] = {};
#pragma GCC unroll 1
  for (size_t at = k; at < k + Group; at += kKStep) {
    GLUFUSE_UNROLL
    for (size_t j = 0; j < kKStep; ++j) {
      AddOuterProduct<1, kPanelVectors>(
          [&](size_t, size_t v) GLUFUSE_INLINE_LAMBDA -> Floats& { return sums[j % 2][v]; },
          [&](size_t) GLUFUSE_INLINE_LAMBDA { return row[at + j]; },
          [&](size_t v) GLUFUSE_INLINE_LAMBDA { return chunk.At(at, j, v * kLanes); });
    }
  }
  for (size_t v = 0; v < kPanelVectors; ++v) {
    Store(sums[0][v] + sums[1][v] + Load<Floats>(totals + v * kLanes), totals + v * kLanes);
  }
}

// Adds the products of the `Group` values from k on, for a group of digits. The sums of the top
// digits and those of the others each fit an int32, so they are exact, zero points included.
template <size_t Bits, size_t Group, class Zero>
GLUFUSE_INLINE void AddDigitGroup(const DequantizedChunk<Bits, Zero, Group>& chunk,
                                  const DigitGroup& group, size_t k, float* totals) {
  // Codes of 4 bits lie within 8 of the middle one, so then even the whole sum fits an int32.
  constexpr bool kFitsOneSum = Bits == 4 && std::is_void_v<Zero>;
  const size_t start = Group == kGroupSize ? 0 : k % kGroupSize;
  int32_t high_sum = 0, low_sum = 0;
  for (size_t half = 0; half < Group / kFineGroupSize; ++half) {
    high_sum += group.high_sums[start / kFineGroupSize + half];
    low_sum += group.low_sums[start / kFineGroupSize + half];
  }
  constexpr int kMiddleCode = 1 << (Bits - 1);
  constexpr bool kUsesPairs = !kDotTakesBytes && (Bits == 8 || !kHasByteProduct);
  constexpr size_t kVectors = kUsesPairs ? Min(4, kPanelVectors) : kDotVectors;
  [[maybe_unused]] const auto pairs = [&]() GLUFUSE_INLINE_LAMBDA {
    if constexpr (kUsesPairs)
      return DigitPairs<Group>(group, start);
    else
      return nullptr;
  }();
  GLUFUSE_UNROLL
  for (size_t first = 0; first < kPanelColumns; first += kVectors * kLanes) {
    // Without this barrier the compiler keeps the first pass's broadcast digits on the stack.
    __asm__ volatile("" ::: "memory");
    const auto corrected = [&](size_t digit, size_t v) GLUFUSE_INLINE_LAMBDA {
      if constexpr (kFitsOneSum) return Ints{} + (digit == 2 ? group.correction : 0);
      if (digit == 1) return Ints{};
      const int32_t sum = digit == 0 ? high_sum : low_sum;
      if constexpr (std::is_same_v<Zero, uint32_t>) {
        return (kCodeOffset<Bits> - (Ints)chunk.ZeroPoints(k, first + v * kLanes)) * sum;
      }
      return Ints{} + (kCodeOffset<Bits> - kMiddleCode) * sum;
    };
    Ints sums[DigitGroup::kDigits][kVectors];
    if constexpr (kUsesPairs) {
      DotDigitPairs<Bits, Group>(sums, chunk, k, first, pairs, corrected);
    } else {
      const auto values = [&](size_t digit)
                              GLUFUSE_INLINE_LAMBDA { return group.digits[digit] + start; };
      DotCodes<Bits, Group>(sums, chunk, k, first, values, corrected, [](size_t) {});
    }
    GLUFUSE_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t column = first + v * kLanes;
      const Words low = ((Words)sums[1][v] << 8) + (Words)sums[2][v];
      Floats sum = kFitsOneSum ? ToFloats((Ints)(((Words)sums[0][v] << 16) + low))
                               : Fma(ToFloats(sums[0][v]), Splat(kTopDigit), ToFloats((Ints)low));
      if constexpr (std::is_same_v<Zero, float>) {
        const Floats offsets = float(kMiddleCode) - (Floats)chunk.ZeroPoints(k, column);
        sum = Fma(offsets, Splat(float(high_sum * (1 << 16) + low_sum)), sum);
      }
      // The two scales are applied in turn, because their product could underflow.
      Store(Fma(sum * group.scale, chunk.Scales(k, column), Load<Floats>(totals + column)),
            totals + column);
    }
  }
}

template <size_t Bits, size_t Group, class Zero>
void MultiplyDigitsAs(const Product& product) {
  constexpr size_t kGroupBytes = Group * kPanelColumns * Bits / 8;
  const size_t rows = product.row_count;
  WeightPrefetcher prefetcher(product, kGroupBytes, rows);
  if (!product.accumulate) __builtin_memset(product.sums, 0, rows * kPanelColumns * sizeof(float));
  for (size_t done = 0; done < product.k_count; done += kChunkK) {
    const size_t k_count = Min(kChunkK, product.k_count - done);
    const DequantizedChunk<Bits, Zero, Group> chunk(product.panel, product.k_begin + done, k_count);
    for (size_t row = 0; row < rows; ++row) {
      const void* values = static_cast<const FloatChunk*>(RowsAt(product, done)) + row;
      // Each chunk is summed by itself, which loses less to rounding.
      alignas(kCacheLine) float sums[kPanelColumns];
      // GCC would clear them with a slow string instruction.
      for (size_t i = 0; i < kPanelColumns; i += kLanes) Store(InRegister(Floats{}), sums + i);
      for (size_t k = 0; k < k_count; k += Group) {
        prefetcher.Step<kGroupBytes>();
        const DigitGroup& group = static_cast<const DigitGroup*>(values)[k / kGroupSize];
        if (__builtin_expect(Load<uint32_t>(&group.mark) == DigitGroup::kMark, 1)) {
          AddDigitGroup(chunk, group, k, sums);
        } else {
          AddFloatGroup<Group>(chunk, static_cast<const float*>(values), k, sums);
        }
      }
      float* totals = product.sums + row * kPanelColumns;
      for (size_t column = 0; column < kPanelColumns; column += kLanes) {
        Store(Load<Floats>(sums + column) + Load<Floats>(totals + column), totals + column);
      }
    }
  }
  const auto [call, context] = product.on_tile_done;
  if (call) call(context, 0, rows);
}

// Blocks of 16 are rare, so they have no separate code for weights without zero points.
template <size_t Bits, class Zero>
void MultiplyDigits(const Product& product) {
  if (product.panel.block_size == kFineGroupSize) {
    return MultiplyDigitsAs<Bits, kFineGroupSize, Zero>(product);
  }
  if (product.panel.zero_points) return MultiplyDigitsAs<Bits, kGroupSize, Zero>(product);
  MultiplyDigitsAs<Bits, kGroupSize, void>(product);
}

template <size_t Bits, class Zero>
size_t AddSquares(const Panel& panel, size_t K, float* squares) {
  size_t nonzero = 0;
  for (size_t done = 0; done < K; done += kChunkK) {
    const size_t count = Min(kChunkK, K - done);
    const DequantizedChunk<Bits, Zero> chunk(panel, done, count);
    Ints counts = {};
    for (size_t k = 0; k < count; ++k) {
      Floats sum = {};
      for (size_t column = 0; column < kPanelColumns; column += kLanes) {
        const Floats weights = chunk.At(k - k % kKStep, k % kKStep, column);
        sum = Fma(weights, weights, sum);
        counts -= weights != 0;
      }
      squares[done + k] += Reduce(sum, kPlus)[0];
    }
    nonzero += size_t(Reduce(counts, kPlus)[0]);
  }
  return nonzero;
}

// The driver must take these rows as one register tile.
static_assert(kDigitRows4 <= kTileRows && kDigitRows8 <= kTileRows);

template <size_t Bits, class Zero>
constexpr DigitKernel kDigitKernel = {
    MultiplyDigits<Bits, Zero>, Bits == 4 ? kDigitRows4 : kDigitRows8, AddSquares<Bits, Zero>};

constexpr DigitKernels kDigitKernels = {
    .encode = EncodeDigits,
    .four_bit = kDigitKernel<4, uint32_t>,
    .four_bit_with_float_zeros = kDigitKernel<4, float>,
    .eight_bit = kDigitKernel<8, uint32_t>,
};

}  // namespace
}  // namespace glufuse
