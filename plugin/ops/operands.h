// Where the two operands of an elementwise op lie, as contiguous runs of its output.
#pragma once

#include <algorithm>

#include "ops/op.h"

namespace glufuse {

class Operands {
 public:
  // Two tensors, which broadcast as they did in the nodes that the op replaces.
  static Operands Broadcast(const Shape& a, const Shape& b);
  // Two slices of one tensor, each [start, end, step] along `axis`: its halves, or interleaved.
  static Operands Slices(const Shape& packed, size_t axis, const Shape& a, const Shape& b);

  // Calls body(a, b, out, count) for the outputs in [begin, end). `a` and `b` point at elements of
  // `size` bytes, and `out` is an index.
  template <class Body>
  void ForEachRun(const void* a_data, const void* b_data, size_t size, size_t begin, size_t end,
                  Body body) const {
    while (begin < end) {
      const size_t within = begin % run_;
      size_t count = std::min(run_ - within, end - begin);
      const size_t skipped = interleaved ? 2 * within : within;
      size_t a = a_start_ + (a_repeats_ ? 0 : skipped), b = b_start_ + (b_repeats_ ? 0 : skipped);
      size_t index = begin / run_;
      for (const Axis& axis : outer_) {
        a += index % axis.size * axis.a_stride;
        b += index % axis.size * axis.b_stride;
        index /= axis.size;
      }
      const void *a_run = Offset(a_data, a * size), *b_run = Offset(b_data, b * size);
      if (a_repeats_ || b_repeats_) {
        alignas(64) char copies[kMostCopies * sizeof(float)];
        count = std::min(count, kMostCopies);
        Repeat(a_repeats_ ? a_run : b_run, size, count, copies);
        body(a_repeats_ ? copies : a_run, b_repeats_ ? copies : b_run, begin, count);
      } else {
        body(a_run, b_run, begin, count);
      }
      begin += count;
    }
  }

  Shape shape;
  bool interleaved = false;

 private:
  struct Axis {
    size_t size, a_stride, b_stride;
  };
  static constexpr size_t kMostCopies = 1024;
  static void Repeat(const void* element, size_t size, size_t count, void* copies);

  // One element stands for a whole run. Copies of it keep the run on the vector path.
  bool a_repeats_ = false, b_repeats_ = false;
  size_t run_ = 1, a_start_ = 0, b_start_ = 0;
  std::vector<Axis> outer_;  // innermost first
};

}  // namespace glufuse
