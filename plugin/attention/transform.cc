#include "attention/transform.h"

#include "host/host.h"

namespace glufuse {

void HeadTransform::Copy(const AttentionKernels& kernels, RowCopy copy, size_t batch,
                         size_t token) const {
  const size_t rows = copy.rows;
  if (norm_weights || (table.pairs && !positions.counts_up)) copy.rows = 1;
  for (size_t row = 0; row < rows; row += copy.rows) {
    RowCopy part = copy;
    part.from = Offset(copy.from, row * copy.from_stride);
    part.to = Offset(copy.to, row * copy.to_stride);
    if (table.pairs) {
      const size_t position = positions.Of(first_batch + batch, first_token + token + row);
      const size_t start = position * table.pairs * SizeOf(copy.from_type);
      part.rotation = {Offset(table.cosines, start), Offset(table.sines, start), table.pairs,
                       table.interleaved};
    }
    float normalized[kMaxNormalizedHeadDim];
    if (norm_weights) {
      norm_kernels->rms({static_cast<const float*>(part.from), norm_weights, epsilon, normalized, 1,
                         copy.head_dim});
      part.from = normalized;
    }
    kernels.copy(part);
  }
}

}  // namespace glufuse
