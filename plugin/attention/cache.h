// Keys or values that a node appends to earlier ones.
#pragma once

#include "attention/problem.h"

namespace glufuse {

// present = the first positions of past, then fresh, then zeros. Past and present may be one
// buffer, of which only the fresh positions are then written.
struct Cache {
  void Fill(const AttentionKernels& kernels, size_t batch, size_t head, Span positions) const;
  // About how many elements that writes for one head.
  size_t Cost() const {
    return (is_in_place() ? fresh.positions : present.positions) * present.depth;
  }
  bool is_in_place() const { return past.data == present.data; }

  Heads past, fresh, present;
  size_t kept = 0;                     // of past's positions
  const int32_t* last_keys = nullptr;  // or else, for each batch entry, where fresh ends
  RotaryTable rotary = {};
};

}  // namespace glufuse
