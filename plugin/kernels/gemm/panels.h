// Reads one chunk of a weight panel, in each stored format. docs/ops.md has the layouts.
#pragma once

#include "kernels/gemm/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

template <class Format>
class DenseChunk {
 public:
  using Element = typename Format::Element;
  static constexpr size_t kStepBytes = kKStep * kPanelColumns * sizeof(Element);

  DenseChunk(const Panel& panel, size_t begin, size_t)
      : weights_(static_cast<const Element*>(panel.weights) + begin * kPanelColumns) {}

  // Returns the weights at index k + j, where k is a multiple of kKStep.
  GLUFUSE_INLINE Floats At(size_t k, size_t j, size_t column) const {
    return Format::Read(AddressOf(k + j, column));
  }

  GLUFUSE_INLINE const Element* AddressOf(size_t k, size_t column) const {
    return weights_ + k * kPanelColumns + column;
  }

  // Moves the origin of At and AddressOf forward.
  GLUFUSE_INLINE void Skip(size_t k_count, size_t columns) {
    weights_ = AddressOf(k_count, columns);
  }

 protected:
  const Element* weights_;
};

// Reads bfloat16 weights two vectors at a time, which halves the work of decoding them. The first
// vector gets the even columns and the second the odd ones.
class PairedChunk : public DenseChunk<Bfloat16> {
 public:
  using DenseChunk::DenseChunk;

  // A tile that holds both vectors at once may have no register left for a mask. It sets HoldsBoth.
  template <bool HoldsBoth = false>
  GLUFUSE_INLINE Floats At(size_t k, size_t j, size_t column) const {
    const size_t odd = column / kLanes % 2;
    const Words pairs = Load<Words>(AddressOf(k + j, column - odd * kLanes));
    if (!odd) return (Floats)(pairs << 16);
    return (Floats)(HoldsBoth ? HighHalves(pairs) : pairs & 0xffff0000);
  }
};

// Codes of 4 or 8 bits, with a scale and a zero point for each `Group` of them. A block spans one
// or more groups. `Zero` is the type that the zero points are read as, or void if there are none.
template <size_t Bits, size_t Group, class Zero>
class BlockChunk {
 public:
  static constexpr size_t kStepBytes = kKStep * kPanelColumns * Bits / 8;
  static constexpr uint32_t kMiddleCode = 1 << (Bits - 1);

  GLUFUSE_INLINE BlockChunk(const Panel& panel, size_t begin, size_t k_count)
      : words_(static_cast<const uint8_t*>(panel.weights) + begin / kKStep * kStepBytes) {
    const int block_shift = __builtin_ctzll(panel.block_size);
    WithFormat(panel.type, [&](auto format) GLUFUSE_INLINE_LAMBDA {
      using Format = decltype(format);
      const auto* scales = static_cast<const typename Format::Element*>(panel.scales);
      for (size_t group = 0; group * Group < k_count; ++group) {
        const size_t block = (begin + group * Group) >> block_shift;
        for (size_t column = 0; column < kPanelColumns; column += kLanes) {
          const auto* from = scales + block * kPanelColumns + column;
          if (column * sizeof *from % kCacheLine == 0) {
            Prefetch<1>(reinterpret_cast<uintptr_t>(from) +
                        kBlocksAhead * kPanelColumns * sizeof *from);
          }
          Store(Format::Read(from), &scales_[group][column]);
          if constexpr (!std::is_void_v<Zero>) {
            Store(ReadZeroPoints(panel.zero_points, block, column), &zero_points_[group][column]);
          }
        }
      }
    });
  }

  // Each SIMD lane holds four bytes of one column, for the indices k to k + 7. With 4 bits, the low
  // nibbles hold the even indices. With 8 bits, `half` 0 holds the even indices and `half` 1 the
  // odd ones.
  GLUFUSE_INLINE Words Codes(size_t k, size_t half, size_t column) const {
    const size_t word = (Bits == 8 ? half * kPanelColumns : 0) + column;
    return Load<Words>(words_ + k * (kStepBytes / kKStep) + word * sizeof(uint32_t));
  }
  GLUFUSE_INLINE Floats Scales(size_t k, size_t column) const {
    return Load<Floats>(&scales_[k / Group][column]);
  }
  GLUFUSE_INLINE Words ZeroPoints(size_t k, size_t column) const {
    if constexpr (std::is_void_v<Zero>) return Words{} + kMiddleCode;
    return Load<Words>(&zero_points_[k / Group][column]);
  }

 private:
  static GLUFUSE_INLINE Words ReadZeroPoints(const void* stored, size_t block, size_t column) {
    if constexpr (std::is_same_v<Zero, float>) {
      return Load<Words>(static_cast<const float*>(stored) + block * kPanelColumns + column);
    }
    if (!stored) return Words{} + kMiddleCode;
    constexpr size_t kInAByte = 8 / Bits;
    const auto* bytes = static_cast<const uint8_t*>(stored) + block / kInAByte * kPanelColumns;
    if (column == 0) Prefetch<1>(reinterpret_cast<uintptr_t>(bytes) + kBlocksAhead * kPanelColumns);
    return (Load8(bytes + column) >> uint32_t(block % kInAByte * Bits)) & (2 * kMiddleCode - 1);
  }

  const uint8_t* words_;
  alignas(kCacheLine) float scales_[kChunkK / Group][kPanelColumns];
  alignas(kCacheLine) uint32_t zero_points_[kChunkK / Group][kPanelColumns];
};

// Reads codes as float32: (code - zero point) * scale.
template <size_t Bits, class Zero, size_t Group = kFineGroupSize>
class DequantizedChunk : public BlockChunk<Bits, Group, Zero> {
 public:
  using BlockChunk<Bits, Group, Zero>::BlockChunk;

  GLUFUSE_INLINE Floats At(size_t k, size_t j, size_t column) const {
    const uint32_t shift = uint32_t(Bits == 8 ? j / 2 * 8 : j * 4);
    const Words code = (this->Codes(k, j % 2, column) >> shift) & ((1 << Bits) - 1);
    const Words zero = this->ZeroPoints(k, column);
    if constexpr (std::is_same_v<Zero, float>) {
      return (ToFloats((Ints)code) - (Floats)zero) * this->Scales(k, column);
    }
    // An integer in the low bits of the float 2^23 gives 2^23 plus that integer, so no conversion
    // instruction is needed.
    const Words base = (Words)Splat(0x1p23f);
    return ((Floats)(code | base) - (Floats)(zero | base)) * this->Scales(k, column);
  }
};

// A pass over part of a panel's width skips cache lines, which the hardware prefetcher does not
// foresee.
template <size_t Rows, size_t Vectors>
GLUFUSE_INLINE void PrefetchAlongK(const void* weights) {
  constexpr size_t kDistance = 16 * kPanelColumns * sizeof(float);
  // A shorter tile has too few FMAs to hide the extra instruction.
  if constexpr (Vectors < kPanelVectors && Rows >= 4) {
    // This is pointer arithmetic, because with an integer Clang would keep each unrolled step's
    // address in memory.
    __builtin_prefetch(static_cast<const char*>(weights) + kDistance);
  }
}

// Returns the rows of the chunk that starts at offset `done` of a product's range of K.
GLUFUSE_INLINE const void* RowsAt(const Product& product, size_t done) {
  return static_cast<const char*>(product.rows) + done / kChunkK * product.chunk_stride;
}

// Spreads the prefetch of the weights that come next evenly over the steps that use these.
class WeightPrefetcher {
 public:
  // `passes` is how many times the product steps through its weights.
  WeightPrefetcher(const Product& product, size_t step_bytes, size_t passes)
      : address_(product.next_read), stride_((step_bytes + passes - 1) / passes) {}

  // The first of several passes reads a whole chunk but prefetches only its share of one. This
  // starts far enough ahead to make up for that.
  void Lead(size_t chunk_bytes, size_t passes) { address_ += chunk_bytes - chunk_bytes / passes; }

  void MoveTo(uintptr_t address) { address_ = address; }

  size_t stride() const { return stride_; }

  // Prefetches Count bytes, which is at least the stride. It is a constant, because a loop here
  // would spill the sums.
  template <size_t Count>
  GLUFUSE_INLINE void Step() {
    GLUFUSE_UNROLL
    for (size_t line = 0; line < Count; line += kCacheLine) Prefetch<2>(address_ + line);
    address_ += stride_;
  }

  // Like Step, but in kKStep parts, because a burst of prefetches holds up the loads behind it.
  template <size_t Count, int CacheLevel = 2>
  GLUFUSE_INLINE void StepPart(size_t part) {
    static_assert(Count % kCacheLine == 0);
    GLUFUSE_UNROLL
    for (size_t line = 0; line != Count; line += kCacheLine) {
      if (line * kKStep >= part * Count && line * kKStep < (part + 1) * Count)
        Prefetch<CacheLevel>(address_ + line);
    }
    if (part + 1 == kKStep) address_ += stride_;
  }

 private:
  uintptr_t address_;
  size_t stride_;
};

}  // namespace
}  // namespace glufuse
