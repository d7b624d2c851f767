// The KV cache: keys or values that a node appends to earlier ones.
#pragma once

#include "attention/problem.h"

namespace glufuse {

// The present holds the first positions of the past, then the appended ones, and then zeros. If
// past and present are one buffer, only the appended positions are written.
struct Cache {
  void Fill(const AttentionKernels& kernels, size_t batch, size_t head, Span positions) const;
  // Roughly how many elements Fill writes for one head.
  size_t Cost() const {
    return (is_in_place() ? appended.positions : present.positions) * present.head_dim;
  }
  bool is_in_place() const { return past.data == present.data; }

  HeadsView past, appended, present;
  size_t past_length = 0;  // How many of the past's positions are kept.
  // If set, it gives the last appended position of each batch entry, and past_length is ignored.
  const int32_t* last_keys = nullptr;
  HeadTransform transform = {};
};

}  // namespace glufuse
