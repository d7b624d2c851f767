#include "gemm/rows.h"

#include <algorithm>

namespace glufuse {

std::optional<Rows> Rows::InPlace(const RowEncoding& encoding, const Source& source, size_t first,
                                  bool rereads) {
  const bool is_plain =
      source.type == Type::kFloat32 && !source.normalization.weights && !source.rows.indices;
  if (!is_plain || !encoding.reads_in_place || source.K % kKStep) return {};
  if (Collide(source.K) && rereads) return {};
  return Plain(encoding, static_cast<const float*>(source.data) + first * source.K, source.K);
}

void Rows::Load(const Source& source, size_t skipped, size_t begin, size_t end) const {
  // Four rows of 2,048 floats fill an L1 cache of 32 KiB. So typical rows are still there when they
  // are copied, after their sum of squares.
  constexpr size_t kRowsAtOnce = 4;
  const FloatKernels& kernels = *encoding_.floats;
  const size_t K = source.K, size = SizeOf(source.type);
  const float *weights = source.normalization.weights, *bias = source.normalization.bias;
  for (size_t row = begin, rows; row < end; row += rows) {
    rows = source.rows.RunAt(skipped + row, std::min(kRowsAtOnce, end - row));
    const void* first = Offset(source.data, source.rows[skipped + row] * K * size);
    float means[kRowsAtOnce], factors[kRowsAtOnce];
    for (size_t i = 0; weights && i < rows; ++i) {
      const RowStatistics found =
          kernels.statistics(static_cast<const float*>(first) + i * K, K, source.normalization);
      means[i] = found.mean;
      factors[i] = found.factor;
    }
    for (size_t k = 0; k < K; k += kChunkK) {
      alignas(kCacheLine) FloatChunk staged[kRowsAtOnce];
      const bool is_staged = encoding_.int8;
      const size_t count = std::min(kChunkK, K - k);
      kernels.copy_rows({source.type, Offset(first, k * size), K, rows, count, factors,
                         weights ? weights + k : nullptr, means, bias ? bias + k : nullptr},
                        is_staged ? staged : static_cast<FloatChunk*>(At(k, row)));
      for (size_t done = 0; is_staged && done < count; done += kGroupSize) {
        Quantize(staged[0].values + done, kChunkK, k + done, row, rows);
      }
    }
    if (encoding_.round_rows) Round(K, source.shares, row, row + rows);
  }
}

void Rows::Round(size_t K, const float* shares, size_t begin, size_t end) const {
  for (size_t k = 0; k < K; k += kChunkK) {
    encoding_.round_rows(static_cast<FloatChunk*>(At(k, begin)), end - begin,
                         std::min(kChunkK, K - k), shares ? shares + k : nullptr);
  }
}

}  // namespace glufuse
