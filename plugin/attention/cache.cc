#include "attention/cache.h"

#include <cstring>

namespace glufuse {

void Cache::Fill(const AttentionKernels& kernels, size_t batch, size_t head, Span positions) const {
  const size_t start = last_keys ? size_t(last_keys[batch]) + 1 - appended.positions : past_length;
  const size_t first = std::clamp(start, positions.begin, positions.end);
  const size_t last = std::clamp(start + appended.positions, positions.begin, positions.end);
  const size_t row_bytes = present.head_dim * SizeOf(present.type);
  if (row_bytes == 0) return;
  if (first > positions.begin && !is_in_place()) {
    std::memcpy(present.At(batch, head, positions.begin), past.At(batch, head, positions.begin),
                (first - positions.begin) * row_bytes);
  }
  if (last > first) {
    RowCopy copy = {appended.type, present.type, appended.At(batch, head, first - start),
                    present.At(batch, head, first), present.head_dim};
    copy.rows = last - first;
    copy.from_stride = appended.position_stride;
    copy.to_stride = row_bytes;
    transform.Copy(kernels, copy, batch, first - start);
  }
  if (positions.end > last && !is_in_place()) {
    std::memset(present.At(batch, head, last), 0, (positions.end - last) * row_bytes);
  }
}

}  // namespace glufuse
