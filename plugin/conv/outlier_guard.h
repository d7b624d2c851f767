// Decides whether the values of an input patch are uniform enough for Winograd's method.
//
// A result's error grows with the largest value of the whole patch. Its usual size follows from the
// values in its own window, which holds one of the patch's middle pixels. So the guard compares the
// two, and weighs each channel by how much the filters make of it.
#pragma once

#include "conv/problem.h"

namespace glufuse {

class OutlierGuard {
 public:
  explicit OutlierGuard(const Filters& filters);

  // Gives the patch the weights of the channels from `channel` on.
  template <class Patch>
  void SetWeights(size_t channel, Patch& patch) const {
    patch.peak_weights = peak_weights_.data() + channel;
    patch.usual_weights = usual_weights_.data() + channel;
  }
  bool Allows(const Magnitudes& largest, size_t middle_pixels) const {
    const float min = *std::min_element(largest.middle, largest.middle + middle_pixels);
    return largest.patch <= max_magnitude_ && largest.patch <= kMaxContrast * min;
  }

 private:
  // A result's error is up to about 1e-6 of what the patch's largest value adds to a sum. If that
  // value is at most this many times the largest in the result's own window, the error stays under
  // 1e-4.
  static constexpr float kMaxContrast = 32;

  // A filter's share for a channel is its largest weight in that channel, divided by its largest
  // weight of all. These are the maximum and the median of the shares over the filters.
  std::vector<float> peak_weights_, usual_weights_;
  float max_magnitude_;
};

}  // namespace glufuse
