// Running sums. Every SIMD lane computes a sum of its own in sequential order, so rounding,
// overflow and NaN occur exactly where they do in a scalar loop. A parallel prefix sum within a
// vector would change them.
#pragma once

#include "kernels/reductions/table.h"
#include "kernels/simd.h"

namespace glufuse {
namespace {

// An inclusive sum starts from -0, the only value that can be added to any other without changing
// it.
GLUFUSE_INLINE float EmptySum(const Scan& scan) { return scan.exclusive ? 0.0f : -0.0f; }

template <class Sum>
GLUFUSE_INLINE Sum Advance(Sum& sum, Sum next, bool exclusive) {
  const Sum before = sum;
  sum += next;
  return exclusive ? before : sum;
}

// Calls step(start, count) on the segments of [0, length), in the direction of the scan.
template <bool Reverse, class Step>
GLUFUSE_INLINE void ForEachSegment(size_t length, size_t size, Step step) {
  size_t done = 0;
  for (; done + size <= length; done += size) step(Reverse ? length - done - size : done, size);
  if (done < length) step(Reverse ? 0 : done, length % size);
}

// Scans one row in each SIMD lane. A square of values is transposed, summed vector by vector, and
// transposed back.
template <class Format, bool Reverse>
void ScanRowsInLanes(const Scan scan, size_t first_row, size_t rows, size_t segment) {
  using Element = typename Format::Element;
  const Element* in = static_cast<const Element*>(scan.in) + first_row * scan.stride;
  Element* out = static_cast<Element*>(scan.out) + first_row * scan.stride;
  Floats sum = Splat(EmptySum(scan));
  const auto scan_square = [&](size_t start, size_t columns) GLUFUSE_INLINE_LAMBDA {
    Floats square[kLanes];
    GLUFUSE_UNROLL
    for (size_t row = 0; row < kLanes; ++row) {
      square[row] = row < rows ? Read<Format>(in + row * scan.stride + start, columns) : Floats{};
    }
    Transpose(square);
    GLUFUSE_UNROLL
    for (size_t step = 0; step < kLanes; ++step) {
      const size_t column = Reverse ? kLanes - 1 - step : step;
      if (column < columns) square[column] = Advance(sum, square[column], scan.exclusive);
    }
    Transpose(square);
    GLUFUSE_UNROLL
    for (size_t row = 0; row < kLanes; ++row) {
      if (row < rows) Write<Format>(square[row], out + row * scan.stride + start, columns);
    }
  };
  ForEachSegment<Reverse>(scan.length, segment, [&](size_t base, size_t length) {
    ForEachSegment<Reverse>(length, kLanes,
                            [&](size_t start, size_t columns)
                                GLUFUSE_INLINE_LAMBDA { scan_square(base + start, columns); });
  });
}

// Scans one row with scalar additions, for when there are too few rows to fill the SIMD lanes.
template <class Format, bool Reverse>
void ScanOneRow(const Scan scan, size_t row) {
  using Element = typename Format::Element;
  const Element* in = static_cast<const Element*>(scan.in) + row * scan.stride;
  Element* out = static_cast<Element*>(scan.out) + row * scan.stride;
  float sum = EmptySum(scan);
  ForEachSegment<Reverse>(scan.length, kLanes,
                          [&](size_t start, size_t lanes) GLUFUSE_INLINE_LAMBDA {
                            Floats values = Read<Format>(in + start, lanes);
                            GLUFUSE_UNROLL
                            for (size_t step = 0; step < kLanes; ++step) {
                              const size_t lane = Reverse ? kLanes - 1 - step : step;
                              if (lane < lanes)
                                values[lane] = Advance<float>(sum, values[lane], scan.exclusive);
                            }
                            Write<Format>(values, out + start, lanes);
                          });
}

template <bool Reverse>
struct LaneBefore {
  static constexpr uint32_t At(size_t lane) {
    return uint32_t((lane + (Reverse ? 1 : kLanes - 1)) % kLanes);
  }
};

// For rows so short that a square would be mostly empty. Several rows lie in one vector. Step i
// adds the previous lane to the lanes at position i of their rows.
template <class Format, bool Reverse>
void ScanShortRows(const Scan scan, size_t rows) {
  using Element = typename Format::Element;
  const size_t length = scan.length, step = kLanes / length * length, count = rows * length;
  Ints position = {};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    position[lane] = int32_t(Reverse ? length - 1 - lane % length : lane % length);
  }
  for (size_t done = 0; done < count; done += step) {
    // Lanes past the last whole row are written again by the next step.
    const size_t lanes = Min(kLanes, count - done);
    Floats sums = Read<Format>(static_cast<const Element*>(scan.in) + done, lanes);
    if (scan.exclusive) sums = position == 0 ? Floats{} : Shuffle<LaneBefore<Reverse>>(sums, sums);
    for (int32_t at = 1; at < int32_t(length); ++at) {
      sums = position == at ? Shuffle<LaneBefore<Reverse>>(sums, sums) + sums : sums;
    }
    Write<Format>(sums, static_cast<Element*>(scan.out) + done, lanes);
  }
}

template <class Format, bool Reverse>
void ScanRowsAs(const Scan& scan, size_t rows, size_t segment) {
  if (2 * scan.length <= kLanes) return ScanShortRows<Format, Reverse>(scan, rows);
  constexpr size_t kMinRowsForLanes = 3;
  size_t row = 0;
  for (; row + kMinRowsForLanes <= rows; row += kLanes) {
    ScanRowsInLanes<Format, Reverse>(scan, row, Min(kLanes, rows - row), segment);
  }
  for (; row < rows; ++row) ScanOneRow<Format, Reverse>(scan, row);
}

void ScanRows(const Scan& scan, size_t rows, size_t segment) {
  WithFormat(scan.type, [&](auto format) {
    using Format = decltype(format);
    scan.reverse ? ScanRowsAs<Format, true>(scan, rows, segment)
                 : ScanRowsAs<Format, false>(scan, rows, segment);
  });
}

template <class Format>
void ScanColumnsAs(const Scan scan, size_t columns, float* sums) {
  using Element = typename Format::Element;
  constexpr bool kOutputHoldsSums = sizeof(Element) == sizeof(float);
  constexpr size_t kPageBytes = 4096, kCachedElements = 1 << 20;
  const auto offset = [=](size_t step) {
    return (scan.reverse ? scan.length - 1 - step : step) * scan.stride;
  };
  // The tail's sums stay in a register, because reading back a partial store stalls.
  const size_t whole = columns / kLanes * kLanes;
  Floats tail_sums = {};
  // The hardware prefetcher does not follow a strip from one row to the next, so we prefetch. On a
  // wide strip that is already in the cache, that would only slow it down.
  const bool prefetches = columns < scan.stride && (columns * sizeof(Element) <= kPageBytes ||
                                                    scan.length * scan.stride > kCachedElements);
  const size_t ahead = (scan.reverse ? 0 - scan.stride : scan.stride) * sizeof(Element);
  for (size_t step = 0; step < scan.length; ++step) {
    Element* out = static_cast<Element*>(scan.out) + offset(step);
    const bool adds = step > 0 || !scan.exclusive;
    const Element* in =
        static_cast<const Element*>(scan.in) + offset(adds ? step - scan.exclusive : 0);
    const float* previous = sums;
    if (kOutputHoldsSums && step > 0) previous = static_cast<float*>(scan.out) + offset(step - 1);
    for (size_t i = 0; i < whole; i += kLanes) {
      if (prefetches) {
        Prefetch<2>(reinterpret_cast<uintptr_t>(in + i) + ahead);
        Prefetch<2>(reinterpret_cast<uintptr_t>(out + i) + ahead);
      }
      Floats sum = adds ? Format::Read(in + i) : Floats{};
      if (step > 0) sum += Load<Floats>(previous + i);
      if (!kOutputHoldsSums) Store(sum, sums + i);
      Format::Write(sum, out + i);
    }
    if (whole == columns) continue;
    const Floats next = adds ? Read<Format>(in + whole, columns % kLanes) : Floats{};
    tail_sums = step > 0 ? tail_sums + next : next;
    Write<Format>(tail_sums, out + whole, columns % kLanes);
  }
}

void ScanColumns(const Scan& scan, size_t columns, float* sums) {
  WithFormat(scan.type, [&](auto format) { ScanColumnsAs<decltype(format)>(scan, columns, sums); });
}

}  // namespace
}  // namespace glufuse
