// Where the windows of a convolution or a pool lie on an image.
#pragma once

#include <algorithm>

#include "host/host.h"

namespace glufuse {

// With this limit, no product of a window's side and an image's size can overflow.
constexpr int64_t kMaxSide = 1024;

// The values are those of a node's attribute `padding`.
enum class Padding { kStated = 0, kSameUpper = 1, kSameLower = 2 };

// What happens if the window is longer than the padded image. If it is longer by two strides or
// more, that is always an error.
enum class Overhang {
  kFails,
  kGivesNothing,
  // One partial window if it is longer by less than a stride, and otherwise nothing.
  kGivesPartialWindow,
};

// Skips the division if the divisor is 1, as a stride mostly is. A tiny image takes little longer
// than a few dozen divisions.
inline size_t QuickCeilDiv(size_t a, size_t b) { return b == 1 ? a : CeilDiv(a, b); }

struct Taps {
  size_t begin, end;
  size_t count() const { return end - begin; }
};

struct Axis {
  // Works out the padding and the output's size.
  void Fit(size_t size, Padding padding, Overhang overhang);
  // Returns the position of a tap in the image. A position before the image wraps around, so one
  // comparison finds the padding on both sides.
  size_t Position(size_t window, size_t tap) const {
    return window * stride + tap * dilation - before;
  }
  // Returns the taps of a window that lie inside the image.
  Taps TapsOf(size_t window) const;
  // Returns a range of taps outside which every window has only padding. It is never empty.
  Taps LiveTaps() const;
  // Returns the windows that have this tap inside the image.
  Taps WindowsWith(size_t tap) const;
  // Returns how many taps lie inside the image, summed over the windows.
  size_t TapsInside() const;
  size_t Span() const { return (kernel - 1) * dilation + 1; }
  // Returns the first window after `window` that may have other taps inside the image.
  size_t EndOfRun(size_t window) const;

  size_t kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;
  size_t input = 0, output = 0;
  Taps whole = {};  // The windows whose taps all lie inside the image.
};

// Adjacent pixels in one row of the output, whose windows have the same taps.
struct PixelRun {
  // `pixel` is the index of the first among all the pixels of the output.
  size_t pixel, count;
  size_t batch, y, x;
  Taps rows, columns;
};

struct Window {
  // Reads all the window's attributes but `padding`, which convolutions and pools store
  // differently. A one-dimensional window is read as one of height 1.
  static Window Read(const Attributes& attributes, Padding padding);

  Window On(size_t height, size_t width, Overhang overhang) const;
  size_t Area() const { return y.kernel * x.kernel; }
  size_t OutputArea() const { return y.output * x.output; }

  // Calls body on runs that cover the output's pixels [begin, end).
  template <class Body>
  void ForEachRun(size_t begin, size_t end, Body body) const {
    for (size_t pixel = begin; pixel < end;) {
      const size_t line = pixel / x.output, start = line * x.output;
      const size_t batch = line / y.output, row = line % y.output;
      const size_t last = std::min(x.output, end - start);
      const Taps rows = y.TapsOf(row);
      for (size_t column = pixel - start, next; column < last; column = next) {
        next = std::min(last, x.EndOfRun(column));
        body(PixelRun{start + column, next - column, batch, row, column, rows, x.TapsOf(column)});
      }
      pixel = start + last;
    }
  }

  Axis y, x;
  Padding padding = Padding::kStated;
  size_t dimensions = 2;
};

}  // namespace glufuse
