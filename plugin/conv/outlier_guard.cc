#include "conv/outlier_guard.h"

#include <cmath>

namespace glufuse {
namespace {

// A result's error is up to about 1e-6 of what the patch's largest value adds to a sum. If that
// value is at most this many times the largest in the result's own window, the error stays under
// 1e-4.
constexpr float kMaxContrast = 32;
// These bound a channel's weight from below, and a value times that weight from above. Within them
// neither the transformed input nor its products overflow.
constexpr float kMinWeight = 0x1p-20f, kMaxMagnitude = 0x1p80f;

// Every window of a tile holds one of the patch's two middle lines. If that is padding, the window
// also holds the image's nearest line, unless the padding is wide enough for a whole window.
size_t MiddleLine(const Axis& axis, size_t first, size_t which) {
  const size_t middle = kFilterSide - 1 + which;
  if (std::max(axis.before, axis.after) >= kFilterSide || axis.input == 0) return middle;
  return std::clamp(first + middle, axis.before, axis.before + axis.input - 1) - first;
}

// A weight that is not finite counts as infinity.
float LargestWeight(const Filters& filters, size_t column, size_t channel) {
  float largest = 0;
  for (size_t tap = 0; tap < filters.area; ++tap) {
    const float weight = filters.At(column, channel, tap);
    largest = std::max(largest, std::isfinite(weight) ? std::abs(weight) : INFINITY);
  }
  return largest;
}

}  // namespace

OutlierGuard::OutlierGuard(const Filters& filters)
    : peak_weights_(filters.channels + kLineFloats, kMinWeight), usual_weights_(peak_weights_) {
  std::vector<std::vector<float>> shares(filters.channels);
  std::vector<float> weights(filters.channels);
  float largest = 1;
  for (size_t column = 0; column < filters.out_channels; ++column) {
    for (size_t channel = 0; channel < filters.channels; ++channel) {
      weights[channel] = LargestWeight(filters, column, channel);
    }
    const float own = *std::max_element(weights.begin(), weights.end());
    largest = std::max(largest, own);
    if (own == 0 || std::isinf(own)) continue;
    for (size_t channel = 0; channel < filters.channels; ++channel) {
      shares[channel].push_back(std::max(kMinWeight, weights[channel] / own));
    }
  }
  max_magnitude_ = std::isinf(largest) ? -1 : kMaxMagnitude / largest;
  for (size_t channel = 0; channel < filters.channels && !shares[0].empty(); ++channel) {
    std::vector<float>& own = shares[channel];
    const auto median = own.begin() + ptrdiff_t(own.size() / 2);
    std::nth_element(own.begin(), median, own.end());
    usual_weights_[channel] = *median;
    peak_weights_[channel] = *std::max_element(median, own.end());
  }
  // Rescale the medians. Otherwise sparse filters, whose median share is small for every channel,
  // could never use Winograd's method.
  const float max_usual = *std::max_element(usual_weights_.begin(), usual_weights_.end());
  for (size_t channel = 0; channel < filters.channels; ++channel) {
    usual_weights_[channel] = std::min(peak_weights_[channel], usual_weights_[channel] / max_usual);
  }
}

void OutlierGuard::FindMiddle(const Window& window, size_t top, size_t left, PatchPixels& patch) {
  for (size_t i = 0; i < kMiddlePixels; ++i) {
    patch.middle[i] =
        MiddleLine(window.y, top, i / 2) * kPatchSide + MiddleLine(window.x, left, i % 2);
  }
}

bool OutlierGuard::Allows(const Magnitudes& largest) const {
  const float min = *std::min_element(largest.middle, largest.middle + kMiddlePixels);
  return largest.patch <= max_magnitude_ && largest.patch <= kMaxContrast * min;
}

}  // namespace glufuse
