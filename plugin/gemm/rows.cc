#include "gemm/rows.h"

#include <algorithm>
#include <cmath>

namespace glufuse {

std::optional<Rows> Rows::InPlace(const Method& method, const Source& source, size_t first,
                                  bool rereads) {
  const bool is_plain = source.type == Type::kFloat32 && !source.normalization.weights;
  if (!is_plain || method.rows != RowLayout::kFloat || source.depth % kDepthStep) return {};
  if (Collide(source.depth) && rereads) return {};
  return Plain(method, static_cast<const float*>(source.data) + first * source.depth, source.depth);
}

void Rows::Load(const Source& source, size_t skipped, size_t begin, size_t end) const {
  // Few enough to stay in the L1 cache between their sum of squares and their copy.
  constexpr size_t kRowsAtOnce = 4;
  const FloatKernels& kernels = *method_.set.floats;
  const size_t depth = source.depth, size = SizeOf(source.type);
  const auto [weights, epsilon] = source.normalization;
  for (size_t row = begin; row < end; row += kRowsAtOnce) {
    const size_t rows = std::min(kRowsAtOnce, end - row);
    const void* first = Offset(source.data, (skipped + row) * depth * size);
    float factors[kRowsAtOnce];
    for (size_t i = 0; weights && i < rows; ++i) {
      const float squares =
          kernels.sum_squares(static_cast<const float*>(first) + i * depth, depth);
      factors[i] = 1 / std::sqrt(squares / float(depth) + epsilon);
    }
    for (size_t k = 0; k < depth; k += kChunkDepth) {
      alignas(kCacheLine) FloatChunk staged[kRowsAtOnce];
      const bool is_staged = method_.int8();
      const size_t count = std::min(kChunkDepth, depth - k);
      kernels.copy_rows({source.type, Offset(first, k * size), depth, rows, count, factors,
                         weights ? weights + k : nullptr},
                        is_staged ? staged : static_cast<FloatChunk*>(At(k, row)));
      for (size_t done = 0; is_staged && done < count; done += kGroupDepth) {
        Quantize(staged[0].values + done, kChunkDepth, k + done, row, rows);
      }
    }
    if (method_.rows == RowLayout::kInt16) Round(depth, row, row + rows);
  }
}

void Rows::Round(size_t depth, size_t begin, size_t end) const {
  for (size_t k = 0; k < depth; k += kChunkDepth) {
    method_.set.integers->round_rows(static_cast<FloatChunk*>(At(k, begin)), end - begin,
                                     std::min(kChunkDepth, depth - k));
  }
}

}  // namespace glufuse
