#include "conv/outlier_guard.h"

#include <cmath>
#include <cstring>

namespace glufuse {
namespace {

// These bound a channel's weight from below, and a value times that weight from above. Within them
// neither the transformed input nor its products overflow.
constexpr float kMinWeight = 0x1p-20f, kMaxMagnitude = 0x1p80f;

// Returns the largest weight that each column of a panel has for a channel. A weight that is not
// finite counts as infinity. Magnitudes are compared by their bits, so that the loops vectorize.
void FindLargest(const Filters& filters, size_t panel, size_t channel, float* largest) {
  constexpr int32_t kInfinity = 0x7f800000;
  int32_t most[kPanelColumns] = {}, bits[kPanelColumns];
  for (size_t tap = 0; tap < filters.area; ++tap) {
    std::memcpy(bits, filters.At(panel, tap, channel), sizeof bits);
    for (size_t i = 0; i < kPanelColumns; ++i) most[i] = std::max(most[i], bits[i] & INT32_MAX);
  }
  for (int32_t& each : most) each = std::min(each, kInfinity);
  std::memcpy(largest, most, sizeof most);
}

}  // namespace

OutlierGuard::OutlierGuard(const Filters& filters)
    : peak_weights_(filters.channels + kLineFloats, kMinWeight), usual_weights_(peak_weights_) {
  std::vector<std::vector<float>> shares(filters.channels);
  std::vector<float> weights(filters.channels * kPanelColumns);
  float largest = 1;
  for (size_t panel = 0; panel < filters.Panels(); ++panel) {
    float own[kPanelColumns] = {};
    for (size_t channel = 0; channel < filters.channels; ++channel) {
      float* found = &weights[channel * kPanelColumns];
      FindLargest(filters, panel, channel, found);
      for (size_t i = 0; i < kPanelColumns; ++i) own[i] = std::max(own[i], found[i]);
    }
    largest = std::max(largest, *std::max_element(own, own + kPanelColumns));
    for (size_t channel = 0; channel < filters.channels; ++channel) {
      for (size_t i = 0; i < kPanelColumns; ++i) {
        if (own[i] == 0 || std::isinf(own[i])) continue;
        const float share = weights[channel * kPanelColumns + i] / own[i];
        shares[channel].push_back(std::max(kMinWeight, share));
      }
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

}  // namespace glufuse
