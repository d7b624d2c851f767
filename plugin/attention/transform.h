// What is done to each new query or key before it is used: a normalization, and then a rotation.
#pragma once

#include "kernels/attention/table.h"
#include "norm/family.h"

namespace glufuse {

// A normalized head lies on the stack until it is rotated.
constexpr size_t kMaxNormalizedHeadDim = 1024;

// The positions of the new tokens, in the table of the rotary embedding.
struct TokenPositions {
  size_t Of(size_t batch, size_t token) const {
    const int64_t* own = values + batch * batch_stride;
    return counts_up ? size_t(*own) + token : size_t(own[token]);
  }

  const int64_t* values;
  size_t batch_stride;
  bool counts_up;  // Whether only the first position of each batch entry is given.
};

struct HeadTransform {
  bool is_identity() const { return !norm_weights && !table.pairs; }
  // Transforms the rows as it copies them. They belong to the new tokens from `token` on.
  void Copy(const AttentionKernels& kernels, RowCopy copy, size_t batch, size_t token) const;

  // If there are weights, the rows are float32 and get an RMS normalization.
  const float* norm_weights = nullptr;
  float epsilon = 0;
  const NormKernels* norm_kernels = nullptr;
  Rotation table = {};  // It has a row for each position.
  TokenPositions positions = {};
  // The batch entry and the token that 0 stands for, if a run is divided into parts.
  size_t first_batch = 0, first_token = 0;
};

}  // namespace glufuse
