#include "projection/kept_rows.h"

#include <cstring>

#include "host/workers.h"

namespace glufuse {

KeptRows::KeptRows(Context& context, std::optional<size_t> input, size_t rows)
    : rows_(rows), count_(rows) {
  if (!input) return;
  const Tensor mask = context.Input(*input);
  if (mask.shape.empty()) return;
  if (ElementCount(mask.shape) != rows) {
    Fail("the mask of kept tokens has the shape " + Describe(mask.shape) + ", but there are " +
         std::to_string(rows) + " rows");
  }
  mask_ = static_cast<const float*>(mask.data);
  count_ -= size_t(std::count(mask_, mask_ + rows, 0.0f));
  if (count_ == rows) return;
  indices_.reserve(count_);
  for (size_t row = 0; row < rows; ++row) {
    if (mask_[row] != 0) indices_.push_back(row);
  }
}

void KeptRows::ClearSkipped(Context& context, void* result, size_t row_bytes) const {
  if (count_ == rows_) return;
  const size_t grain = Grain(rows_, CeilDiv(row_bytes, sizeof(float) * kAdditionsPerElement), 1);
  ForEachRange(context, rows_, grain, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) {
      if (mask_[row] == 0) std::memset(Offset(result, row * row_bytes), 0, row_bytes);
    }
  });
}

}  // namespace glufuse
