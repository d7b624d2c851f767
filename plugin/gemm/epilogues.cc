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
void Fetch(const void* first_row, size_t bytes, size_t stride, size_t rows) {
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < bytes; i += kCacheLine) {
      __builtin_prefetch(Offset(first_row, row * stride + i), ForWriting, ForWriting ? 3 : 2);
    }
  }
}

}  // namespace

void ToOutput::Claim(const Patch& patch) const {
  const Output output = At(patch);
  const size_t size = SizeOf(output.type);
  const size_t bytes = matrix_->Columns(patch.panel) * size, stride = matrix_->width * size;
  Fetch<true>(output.data, bytes, stride, patch.rows);
  if (output.residual) Fetch<false>(output.residual, bytes, stride, patch.rows);
}

void ToOutput::Finish(const Patch& patch, float* sums, const float*) const {
  const FloatKernels& kernels = *matrix_->method->set.floats;
  const PanelAffine own(*matrix_, patch.panel);
  Affine affine = own;
  if (activation_.gate != Gate::kNone) {
    kernels.activate(activation_, sums, affine, nullptr, {}, patch.rows, sums, kPanelColumns);
    affine = {1, kNoBias};
  }
  const Output output = At(patch);
  kernels.finish(sums, affine, patch.rows, matrix_->Columns(patch.panel), output.residual,
                 output.type, output.data, matrix_->width);
}

void ToOutput::Direct(const Patch& patch, Destination& to) const {
  const bool is_plain = activation_.gate == Gate::kNone && output_.type == Type::kFloat32;
  if (!is_plain || matrix_->method->int8() || matrix_->Columns(patch.panel) < kPanelColumns) return;
  const Output output = At(patch);
  to = {static_cast<float*>(output.data), output.residual, matrix_->width,
        PanelAffine(*matrix_, patch.panel)};
}

void ToRows::Claim(const Patch& patch) const {
  const Method& method = *gate_.method;
  const size_t k = DepthOf(patch), size = method.int8() ? 1 : sizeof(float);
  Fetch<true>(Offset(rows_.At(k, patch.row), k % kChunkDepth * size), kPanelColumns * size,
              method.ChunkBytes(), patch.rows);
}

void ToRows::Finish(const Patch& patch, float* sums, const float* values) const {
  const PanelAffine gate(gate_, patch.panel), value(value_ ? *value_ : gate_, patch.panel);
  const size_t columns = gate_.Columns(patch.panel);
  rows_.StoreGroup(DepthOf(patch), patch.row, patch.rows, sums, [&](float* out, size_t stride) {
    gate_.method->set.floats->activate(activation_, sums, gate, values, value, patch.rows, out,
                                       stride);
    // An infinite input would turn the padding's zero weights into NaN.
    for (size_t row = 0; row < patch.rows && columns < kPanelColumns; ++row) {
      std::fill(out + row * stride + columns, out + row * stride + kPanelColumns, 0.0f);
    }
  });
}

}  // namespace glufuse
