// The kernels of scans and sums, as a table for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

struct Scan {
  Type type;
  bool exclusive;
  bool reverse;
  const void* in;
  void* out;
  size_t length;  // The length of the scanned axis.
  size_t stride;  // The distance between rows, in elements.
};

struct ReductionKernels {
  // Scans along each of `rows` rows, `segment` elements at a time.
  void (*scan_rows)(const Scan&, size_t rows, size_t segment);
  // Scans down each of `columns` columns. 16-bit types need one float of `sums` for each.
  void (*scan_columns)(const Scan&, size_t columns, float* sums);
  int64_t (*xor_sum)(const int16_t* a, const int16_t* b, size_t count, size_t tile);
};

}  // namespace glufuse
