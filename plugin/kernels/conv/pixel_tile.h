// A register tile whose rows are pixels of the input, each behind a pointer of its own.
#pragma once

#include "kernels/conv/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

constexpr size_t kPixelTileRows = Min(kTileRows, kMaxTilePixels);
constexpr size_t kUnrolledChannels = 4;

// With MayChain, a small tile sums in several chains. That changes its rounding.
template <size_t Rows, size_t Vectors, bool MayChain>
class PixelTile {
  // This many independent sums keep the FMA units busy.
  static constexpr size_t kBusySums = 8;
  static constexpr size_t kChains = !MayChain || Rows * Vectors >= kBusySums ? 1
                                    : Rows * Vectors > 2                     ? 2
                                                                             : 4;

 public:
  using Sums = Floats[Rows][Vectors];

  // Adds the products of some adjacent channels, and moves `weights` past them. A vector beyond the
  // panel's width is the first of the next panel. prefetch(j) is called in each unrolled step.
  template <class Prefetcher>
  GLUFUSE_INLINE void Add(const float* const (&rows)[Rows], size_t channels, const float*& weights,
                          size_t panel_stride, Prefetcher prefetch) {
    static_assert(Vectors <= kPanelVectors + 1);
    const auto add = [&](size_t k, size_t chain) GLUFUSE_INLINE_LAMBDA {
      AddOuterProduct<Rows, Vectors>(
          [&](size_t row, size_t v)
              GLUFUSE_INLINE_LAMBDA -> Floats& { return chains_[chain][row][v]; },
          [&](size_t row) GLUFUSE_INLINE_LAMBDA { return rows[row][k]; },
          [&](size_t v) GLUFUSE_INLINE_LAMBDA {
            return Load<Floats>(weights + (v < kPanelVectors ? v * kLanes : panel_stride));
          });
      weights += kPanelColumns;
    };
    size_t k = 0;
    for (; k + kUnrolledChannels <= channels; k += kUnrolledChannels) {
      GLUFUSE_UNROLL
      for (size_t j = 0; j < kUnrolledChannels; ++j) {
        prefetch(j);
        add(k + j, j % kChains);
      }
    }
#pragma GCC unroll 1
    for (; k < channels; ++k) add(k, 0);
  }

  // Adds up the chains. Nothing more may be added before Clear.
  GLUFUSE_INLINE Sums& Total() {
    GLUFUSE_UNROLL
    for (size_t i = Rows * Vectors; i < kChains * Rows * Vectors; ++i) {
      const size_t row = i / Vectors % Rows, v = i % Vectors;
      chains_[0][row][v] += chains_[i / Vectors / Rows][row][v];
    }
    return chains_[0];
  }

  GLUFUSE_INLINE void Clear() {
    GLUFUSE_UNROLL
    for (size_t i = 0; i < kChains * Rows * Vectors; ++i)
      chains_[i / Vectors / Rows][i / Vectors % Rows][i % Vectors] = Floats{};
  }

 private:
  Sums chains_[kChains] = {};
};

// Calls body(height) on as few tiles as cover these rows. Two medium tiles keep the FMA units
// busier than a full one and a very small one.
template <class Body>
GLUFUSE_INLINE void ForEachPixelTile(size_t rows, Body body) {
  while (rows) {
    const size_t height = rows <= kPixelTileRows ? rows : Min(kPixelTileRows, (rows + 1) / 2);
    rows -= WithConstant<kPixelTileRows, true>(height, body);
  }
}

}  // namespace
}  // namespace glufuse
