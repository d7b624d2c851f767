// Reading one chunk of a weight panel, in each stored format. docs/ops.md has the layouts.
#pragma once

#include "kernels/simd.h"

namespace glufuse {
namespace {

template <class Format>
class DenseChunk {
 public:
  using Element = typename Format::Element;
  static constexpr size_t kStepBytes = kDepthStep * kPanelColumns * sizeof(Element);

  DenseChunk(const Panel& panel, size_t begin, size_t)
      : weights_(static_cast<const Element*>(panel.weights) + begin * kPanelColumns) {}

  // The weights at depth k + j, where k is a multiple of kDepthStep.
  GLUFUSE_INLINE Floats At(size_t k, size_t j, size_t column) const {
    return Format::Read(weights_ + (k + j) * kPanelColumns + column);
  }

 protected:
  const Element* weights_;
};

// Of two vectors, the first has the even columns and the second the odd: half the work to decode.
class PairedChunk : public DenseChunk<Bfloat16> {
 public:
  using DenseChunk::DenseChunk;

  GLUFUSE_INLINE Floats At(size_t k, size_t j, size_t column) const {
    const size_t odd = column / kLanes % 2;
    const Words pairs = Load<Words>(weights_ + (k + j) * kPanelColumns + column - odd * kLanes);
    return (Floats)(odd ? pairs & 0xffff0000 : pairs << 16);
  }
};

class FourBitChunk {
 public:
  static constexpr size_t kStepBytes = kDepthStep * kPanelColumns / 2;

  GLUFUSE_INLINE FourBitChunk(const Panel& panel, size_t begin, size_t depth)
      : words_(static_cast<const uint8_t*>(panel.weights) + begin / kDepthStep * kStepBytes) {
    const int block_shift = __builtin_ctzll(panel.block_size);
    WithFormat(panel.type, [&](auto format) GLUFUSE_INLINE_LAMBDA {
      using Format = decltype(format);
      const auto* scales = static_cast<const typename Format::Element*>(panel.scales);
      for (size_t group = 0; group * kGroupDepth < depth; ++group) {
        const size_t block = (begin + group * kGroupDepth) >> block_shift;
        for (size_t column = 0; column < kPanelColumns; column += kLanes) {
          const auto* from = scales + block * kPanelColumns + column;
          if (column * sizeof *from % kCacheLine == 0) {
            Prefetch<2>(reinterpret_cast<uintptr_t>(from) + kScalesAhead);
          }
          Store(Format::Read(from), &scales_[group][column]);
        }
        if (!panel.zero_points) continue;
        const uint8_t* pairs =
            static_cast<const uint8_t*>(panel.zero_points) + block / 2 * kPanelColumns;
        for (size_t column = 0; column < kPanelColumns; ++column) {
          zero_points_[group][column] = (uint32_t{pairs[column]} >> (block % 2 * 4)) & 15;
        }
      }
    });
  }

  // Each lane holds one column's weights at depths k to k + 7, lowest bits first.
  GLUFUSE_INLINE Words Nibbles(size_t k, size_t column) const {
    return Load<Words>(words_ + k / kDepthStep * kStepBytes + column * sizeof(uint32_t));
  }
  GLUFUSE_INLINE Floats Scales(size_t k, size_t column) const {
    return Load<Floats>(&scales_[k / kGroupDepth][column]);
  }
  GLUFUSE_INLINE Words ZeroPoints(size_t k, size_t column) const {
    return Load<Words>(&zero_points_[k / kGroupDepth][column]);
  }

 private:
  static constexpr size_t kScalesAhead = 4096;

  const uint8_t* words_;
  alignas(kCacheLine) float scales_[kChunkGroups][kPanelColumns];
  alignas(kCacheLine) uint32_t zero_points_[kChunkGroups][kPanelColumns];
};

// 4-bit weights as float32: (weight - zero point) * scale.
template <bool HasZeroPoints>
class DequantizedChunk : public FourBitChunk {
 public:
  using FourBitChunk::FourBitChunk;

  GLUFUSE_INLINE Floats At(size_t k, size_t j, size_t column) const {
    // An integer in the low bits of 2^23 is that much more than 2^23: no conversion is needed.
    const Words base = (Words)Splat(0x1p23f);
    const Words weight = ((Nibbles(k, column) >> (4 * j)) & 15) | base;
    const Words zero = HasZeroPoints ? ZeroPoints(k, column) | base : base | 8;
    return ((Floats)weight - (Floats)zero) * Scales(k, column);
  }
};

// For the chunk that starts `done` into a product.
GLUFUSE_INLINE const void* RowsAt(const Product& product, size_t done) {
  return static_cast<const char*>(product.rows) + done / kChunkDepth * product.chunk_stride;
}

// Spreads the prefetch of the weights that come next evenly over the steps that use these.
class Lookahead {
 public:
  // `passes` is how many times the product steps through its weights.
  Lookahead(const Product& product, size_t step_bytes, size_t passes)
      : address_(product.next_read), stride_((step_bytes + passes - 1) / passes) {}

  size_t stride() const { return stride_; }

  // Bytes is at least the stride. It is a constant, because a loop here spills the sums.
  template <size_t Bytes>
  GLUFUSE_INLINE void Step() {
    GLUFUSE_UNROLL
    for (size_t line = 0; line < Bytes; line += kCacheLine) Prefetch<2>(address_ + line);
    address_ += stride_;
  }

  // The same in kDepthStep parts, since a burst of prefetches holds up the loads behind it.
  template <size_t Bytes>
  GLUFUSE_INLINE void StepPart(size_t part) {
    GLUFUSE_UNROLL
    for (size_t line = 0; line != Bytes; line += kCacheLine) {
      if (line * kDepthStep >= part * Bytes && line * kDepthStep < (part + 1) * Bytes)
        Prefetch<2>(address_ + line);
    }
    if (part + 1 == kDepthStep) address_ += stride_;
  }

 private:
  uintptr_t address_;
  size_t stride_;
};

}  // namespace
}  // namespace glufuse
