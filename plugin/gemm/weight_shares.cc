#include "gemm/weight_shares.h"

#include <cmath>
#include <numeric>

namespace glufuse {
namespace {

// With 128 columns, a sum of squares is known to about 12%.
constexpr size_t kSampledPanels = 4;
// Both are measured. They keep the error of digits below twice that of MatMulNBits.
constexpr float kUsualTerms = 400, kMaxRoom = 2;

// Returns an empty list if the matrix is too sparse.
std::vector<float> MeasureShares(const Matrix& matrix) {
  std::vector<float> squares(RoundUp(matrix.K, kGroupSize));
  const size_t panels = std::min(kSampledPanels, matrix.Panels());
  size_t columns = 0, terms = 0;
  for (size_t i = 0; i < panels; ++i) {
    const size_t panel = i * matrix.Panels() / panels;
    terms += matrix.digits.add_squares(matrix.PanelAt(panel), matrix.K, squares.data());
    columns += matrix.Columns(panel);
  }
  if (terms < kMinDigitTerms * columns) return {};
  // A longer float32 sum has a larger error of its own, which leaves more room for that of digits.
  const float room = std::min(std::sqrt(float(terms) / (kUsualTerms * float(columns))), kMaxRoom);
  for (auto group = squares.begin(); group != squares.end(); group += kGroupSize) {
    const size_t count = std::min(kGroupSize, matrix.K - size_t(group - squares.begin()));
    const float mean = std::accumulate(group, group + kGroupSize, 0.0f) / float(count);
    // A sum that has overflowed or underflowed tells nothing, so its group gets no share.
    for (size_t k = 0; k < count; ++k)
      group[k] = std::isnormal(mean) ? room * (group[k] / mean) : 0;
  }
  return squares;
}

std::vector<float> LeastShares(const Matrix* matrices, size_t count) {
  std::vector<float> least = MeasureShares(matrices[0]);
  for (size_t i = 1; i < count; ++i) {
    const std::vector<float> others = MeasureShares(matrices[i]);
    if (others.empty()) return {};
    for (size_t k = 0; k < least.size(); ++k) least[k] = std::min(least[k], others[k]);
  }
  return least;
}

}  // namespace

const float* WeightShares::Of(const Matrix* matrices, size_t count) const {
  if (!is_measured_) {
    const std::lock_guard lock(mutex_);
    if (!is_measured_) shares_ = LeastShares(matrices, count);
    is_measured_ = true;
  }
  return shares_.empty() ? nullptr : shares_.data();
}

}  // namespace glufuse
