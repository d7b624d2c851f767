// Where the two operands of an elementwise op lie, as contiguous runs of its output.
#pragma once

#include <algorithm>

#include "ops/op.h"

namespace glufuse {

class Operands {
 public:
  // Two tensors. The pass fuses only shapes that the model declares equal, but the runtime does
  // not enforce symbolic sizes, so these broadcast as the nodes that they replace did.
  static Operands Broadcast(const Shape& a, const Shape& b);
  // Two slices of one tensor, each [start, end, step] along `axis`: its halves, or interleaved.
  static Operands Slices(const Shape& packed, size_t axis, const Shape& a, const Shape& b);

  // Calls body(a, b, out, count), all in elements, for the outputs in [begin, end).
  template <class Body>
  void ForEachRun(size_t begin, size_t end, Body body) const {
    while (begin < end) {
      const size_t within = begin % run_, count = std::min(run_ - within, end - begin);
      const size_t skipped = interleaved ? 2 * within : within;
      size_t a = a_start_ + skipped, b = b_start_ + skipped, index = begin / run_;
      for (const Axis& axis : outer_) {
        a += index % axis.size * axis.a_stride;
        b += index % axis.size * axis.b_stride;
        index /= axis.size;
      }
      body(a, b, begin, count);
      begin += count;
    }
  }

  Shape shape;
  bool interleaved = false;

 private:
  struct Axis {
    size_t size, a_stride, b_stride;
  };
  size_t run_ = 1, a_start_ = 0, b_start_ = 0;
  std::vector<Axis> outer_;  // innermost first
};

}  // namespace glufuse
