// The two kinds of convolution. Each checks the node's workspace, whose sizes docs/workspace.md
// derives.
#pragma once

#include "conv/problem.h"

namespace glufuse {

// The methods estimate their time in multiply-adds. Starting a product takes as long as this many.
constexpr size_t kProductCost = 1200;
// Allocating scratch and dividing a run into tasks takes as long as this many.
constexpr size_t kSetupCost = 40000;
// Starting a row of a product and storing its sums takes as long as this many channels.
constexpr size_t kRowChannels = 3;
// Reading a weight takes as long as multiplying this many rows by it.
constexpr size_t kRowsOfOneWeight = 3;

// Returns how many columns the products of taps or of Winograd's points are charged for. The
// tiles skip the empty half of a last panel.
inline size_t ChargedColumns(const Filters& filters) {
  constexpr size_t kEmptyHalfSaving = 10;
  const size_t padded = filters.Panels() * kPanelColumns;
  return padded - filters.columns >= kHalfPanel ? padded - kEmptyHalfSaving : padded;
}

struct ConvLimits {
  size_t pixels, worker_bytes, shared_bytes;
};

// A convolution in which each filter reads all channels. Each run chooses the method that is
// fastest for its sizes. The filters' data must outlive the result.
std::unique_ptr<Convolver> MakeDense(const Filters&, const ConvLimits&, bool allows_winograd,
                                     const InstructionSet&);
// A depthwise convolution of one image, in which each channel has a filter of its own.
std::unique_ptr<Convolver> MakeDepthwise(const Filters&, const InstructionSet&);

}  // namespace glufuse
