// How much each value of a row counts in the products that read it. The digit encoder needs that:
// a large value coarsens its neighbours, which only its own share of the result can outweigh.
#pragma once

#include <atomic>
#include <mutex>

#include "gemm/matrix.h"

namespace glufuse {

// The error of a float32 sum grows faster with its number of terms than that of digits. With fewer
// nonzero weights than this in a column, it can be less than half as large.
constexpr size_t kMinDigitTerms = 192;

class WeightShares {
 public:
  // Returns for each k the sum of its squared weights, divided by the mean of those sums in its
  // group, times a factor of 0.7 to 2 that grows with K. Of several matrices, the least counts.
  // Returns null if digits do not suit one of them. Only the first call reads the matrices, and it
  // reads only a few of their panels.
  const float* Of(const Matrix* matrices, size_t count) const;

 private:
  mutable std::mutex mutex_;
  mutable std::atomic<bool> is_measured_{false};
  mutable std::vector<float> shares_;
};

}  // namespace glufuse
