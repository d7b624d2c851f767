#include "gemm/epilogues.h"

namespace glufuse {
namespace {

constexpr float kNoBias[kPanelColumns] = {};

// The kernels read a whole panel's biases, so the last panel's are padded.
class PanelAffine {
 public:
  PanelAffine(const Matrix& matrix, size_t panel) : affine_{matrix.scale, kNoBias} {
    if (!matrix.bias) return;
    affine_.bias = matrix.bias + panel * matrix.bias_stride;
    const size_t columns = matrix.Columns(panel);
    if (columns == kPanelColumns) return;
    std::fill(std::copy_n(affine_.bias, columns, padded_), std::end(padded_), 0.0f);
    affine_.bias = padded_;
  }
  PanelAffine(const PanelAffine&) = delete;

  operator Affine() const { return affine_; }

 private:
  Affine affine_;
  float padded_[kPanelColumns];
};

template <bool ForWriting>
void PrefetchRows(const void* first_row, size_t bytes, size_t stride, size_t rows) {
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < bytes; i += kCacheLine) {
      __builtin_prefetch(Offset(first_row, row * stride + i), ForWriting, ForWriting ? 3 : 2);
    }
  }
}

}  // namespace

void ToOutput::Prefetch(const OutputTile& tile) const {
  const size_t size = SizeOf(output_.type);
  const size_t bytes = matrix_->Columns(tile.panel) * size, stride = matrix_->N * size;
  ForEachRun(tile, [&](const OutputTile& run) {
    const Output output = At(run);
    PrefetchRows<true>(output.data, bytes, stride, run.rows);
    if (output.residual) PrefetchRows<false>(output.residual, bytes, stride, run.rows);
  });
}

void ToOutput::Finish(const OutputTile& tile, float* sums, const float*) const {
  const FloatKernels& kernels = *matrix_->encoding->floats;
  const PanelAffine own(*matrix_, tile.panel);
  Affine affine = own;
  if (activation_.kind != ActivationKind::kNone) {
    kernels.activate(activation_, sums, affine, nullptr, {}, tile.rows, sums, kPanelColumns);
    affine = {1, kNoBias};
  }
  ForEachRun(tile, [&](const OutputTile& run) {
    const Output output = At(run);
    kernels.finish(sums + (run.row - tile.row) * kPanelColumns, affine, run.rows,
                   matrix_->Columns(tile.panel), output.residual, output.type, output.data,
                   matrix_->N);
  });
}

void ToOutput::DescribeDestination(const OutputTile& tile, Destination& to) const {
  const bool is_plain = activation_.kind == ActivationKind::kNone && output_.type == Type::kFloat32;
  if (!is_plain || !matrix_->encoding->fills_destination ||
      matrix_->Columns(tile.panel) < kPanelColumns)
    return;
  if (!output_.rows.AreAdjacent(tile.row, tile.rows)) return;
  const Output output = At(tile);
  to = {static_cast<float*>(output.data), output.residual, matrix_->N,
        PanelAffine(*matrix_, tile.panel), false};
}

void ToRows::Prefetch(const OutputTile& tile) const {
  const RowEncoding& encoding = *gate_.encoding;
  const size_t k = KOf(tile), size = encoding.value_bytes;
  PrefetchRows<true>(Offset(rows_.At(k, tile.row), k % kChunkK * size), kPanelColumns * size,
                     encoding.chunk_bytes, tile.rows);
}

void ToRows::Finish(const OutputTile& tile, float* sums, const float* values) const {
  const PanelAffine gate(gate_, tile.panel), value(value_ ? *value_ : gate_, tile.panel);
  const size_t columns = gate_.Columns(tile.panel);
  rows_.StoreGroup(KOf(tile), tile.row, tile.rows, sums, [&](float* out, size_t stride) {
    gate_.encoding->floats->activate(activation_, sums, gate, values, value, tile.rows, out,
                                     stride);
    // An infinite input would turn the padding's zero weights into NaN.
    for (size_t row = 0; row < tile.rows && columns < kPanelColumns; ++row) {
      std::fill(out + row * stride + columns, out + row * stride + kPanelColumns, 0.0f);
    }
  });
}

}  // namespace glufuse
