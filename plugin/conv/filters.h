// A convolution's weights, packed for the matrix product.
#pragma once

#include <memory>

#include "host/host.h"
#include "kernels/conv/table.h"
#include "kernels/gemm/table.h"

namespace glufuse {

constexpr size_t kLineFloats = kCacheLine / sizeof(float);
// In a GLU, a panel has this many columns of the gate and then the same columns of the value.
constexpr size_t kGluColumns = kPanelColumns / 2;

// An array of floats that is aligned to a cache line and filled with zeros.
class AlignedFloats {
 public:
  explicit AlignedFloats(size_t count) : lines_(CeilDiv(count * sizeof(float), kCacheLine)) {}
  float* data() { return reinterpret_cast<float*>(lines_.data()); }
  const float* data() const { return reinterpret_cast<const float*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

// The weights lie as [panel][tap][channel of a group][column], with each panel's K padded.
struct Filters {
  size_t Panels() const { return CeilDiv(columns, kPanelColumns); }
  size_t Columns(size_t panel) const {
    return std::min(kPanelColumns, columns - panel * kPanelColumns);
  }
  // Each panel has a pass, except that a last one that is at most half full joins the one before.
  size_t Passes() const { return std::max<size_t>(1, CeilDiv(columns, kHalfPanel) / 2); }
  size_t ColumnsOfPass(size_t pass, size_t passes) const {
    return pass + 1 < passes ? kPanelColumns : columns - pass * kPanelColumns;
  }
  // Whether two threads that divide the panels between them would get clearly unequal shares.
  bool HasUnevenPanels() const {
    return Panels() < 8 && RoundUp(columns, kHalfPanel) % (2 * kPanelColumns);
  }
  size_t PaddedK() const { return RoundUp(area * channels, kKStep); }
  size_t PanelFloats() const { return PaddedK() * kPanelColumns; }
  size_t IndexOf(size_t panel, size_t tap, size_t channel) const {
    return panel * PanelFloats() + (tap * channels + channel) * kPanelColumns;
  }
  const float* At(size_t panel, size_t tap, size_t channel) const {
    return data + IndexOf(panel, tap, channel);
  }

  // Makes room for weights that cannot be read in place, and returns it.
  float* Allocate() {
    const auto floats = std::make_shared<AlignedFloats>(Panels() * PanelFloats());
    owner = floats;
    data = floats->data();
    return floats->data();
  }

  size_t columns, channels, area;
  const float* data = nullptr;
  std::shared_ptr<const AlignedFloats> owner = nullptr;
};

}  // namespace glufuse
