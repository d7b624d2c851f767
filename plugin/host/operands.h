// Finds the two operands of an elementwise op, as contiguous runs of its output.
#pragma once

#include <algorithm>

#include "host/host.h"

namespace glufuse {

class Operands {
 public:
  // For two tensors that broadcast as in Mul.
  static Operands Broadcast(const Shape& a, const Shape& b);
  // For two slices of one tensor, each given as [start, end, step] along `axis`. They must be its
  // two halves, or its even and odd elements.
  static Operands Slices(const Shape& packed, size_t axis, const Shape& a, const Shape& b);

  // Returns the indices of the elements of a and b that give one output.
  std::pair<size_t, size_t> Sources(size_t out) const {
    const size_t skipped = (interleaved_ ? 2 : 1) * (out % run_);
    size_t a = a_start_ + (a_repeats_ ? 0 : skipped), b = b_start_ + (b_repeats_ ? 0 : skipped);
    size_t index = out / run_;
    for (const Axis& axis : outer_) {
      a += index % axis.size * axis.a_stride;
      b += index % axis.size * axis.b_stride;
      index /= axis.size;
    }
    return {a, b};
  }

  // Calls body(a, b, out, count) for the outputs in [begin, end). `a` and `b` point at elements of
  // `size` bytes, and `out` is an index.
  template <class Body>
  void ForEachRun(const void* a_data, const void* b_data, size_t size, size_t begin, size_t end,
                  Body body) const {
    alignas(kCacheLine) char copies[2][kCopiesBytes];
    while (begin < end) {
      size_t count = std::min(run_ - begin % run_, end - begin);
      const auto [a, b] = Sources(begin);
      const void *a_run = Offset(a_data, a * size), *b_run = Offset(b_data, b * size);
      if (count == run_ && HasShortRuns() && !a_repeats_ && !b_repeats_) {
        const Axis& axis = outer_[0];
        const size_t left = axis.size - begin / run_ % axis.size;
        const size_t runs = std::min({left, (end - begin) / run_, kMaxCopies / run_});
        GatherRuns(a_run, run_ * size, axis.a_stride * size, runs, copies[0]);
        GatherRuns(b_run, run_ * size, axis.b_stride * size, runs, copies[1]);
        count = runs * run_;
        body(copies[0], copies[1], begin, count);
      } else if (a_repeats_ || b_repeats_) {
        count = std::min(count, kMaxCopies);
        Repeat(a_repeats_ ? a_run : b_run, size, count, copies[0]);
        body(a_repeats_ ? copies[0] : a_run, b_repeats_ ? copies[0] : b_run, begin, count);
      } else {
        body(a_run, b_run, begin, count);
      }
      begin += count;
    }
  }

  // Whether a and b are the even and odd elements of one run.
  bool interleaved() const { return interleaved_; }

  Shape shape;

 private:
  struct Axis {
    size_t size, a_stride, b_stride;
  };
  static constexpr size_t kMaxCopies = 1024;
  // GatherRuns copies this many bytes at a time, so it may write that far past its runs.
  static constexpr size_t kCopyStepBytes = 16;
  static constexpr size_t kCopiesBytes = kMaxCopies * sizeof(float) + kCopyStepBytes;
  static constexpr size_t kMinDirectRun = 48;

  // Short runs would leave most SIMD lanes empty, so several are copied side by side first.
  bool HasShortRuns() const { return run_ < kMinDirectRun && !interleaved_ && !outer_.empty(); }
  static void GatherRuns(const void* first, size_t bytes, size_t stride, size_t runs, void* copies);
  static void Repeat(const void* element, size_t size, size_t count, void* copies);

  // Whether one element is broadcast over a whole run. It is then copied many times, so that the
  // run can still use vector code.
  bool a_repeats_ = false, b_repeats_ = false;
  bool interleaved_ = false;
  size_t run_ = 1, a_start_ = 0, b_start_ = 0;
  std::vector<Axis> outer_;  // innermost first
};

}  // namespace glufuse
