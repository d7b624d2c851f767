#include "attention/cache.h"

#include <cstring>

namespace glufuse {

void Cache::Fill(const AttentionKernels& kernels, size_t batch, size_t head, Span positions) const {
  const size_t start = last_keys ? size_t(last_keys[batch]) + 1 - fresh.positions : kept;
  const size_t first = std::clamp(start, positions.begin, positions.end);
  const size_t last = std::clamp(start + fresh.positions, positions.begin, positions.end);
  const size_t row_bytes = present.depth * SizeOf(present.type);
  if (row_bytes == 0) return;
  if (first > positions.begin && !is_in_place()) {
    std::memcpy(present.At(batch, head, positions.begin), past.At(batch, head, positions.begin),
                (first - positions.begin) * row_bytes);
  }
  if (last > first) {
    kernels.copy({fresh.type, present.type, fresh.At(batch, head, first - start),
                  present.At(batch, head, first), present.depth, false, 1,
                  rotary.At(first, fresh.type), last - first, fresh.position_stride, row_bytes});
  }
  if (positions.end > last && !is_in_place()) {
    std::memset(present.At(batch, head, last), 0, (positions.end - last) * row_bytes);
  }
}

}  // namespace glufuse
