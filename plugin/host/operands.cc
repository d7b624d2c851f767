#include "host/operands.h"

#include <cstring>

namespace glufuse {

Operands Operands::Broadcast(const Shape& a, const Shape& b) {
  Operands operands;
  operands.shape.resize(std::max(a.size(), b.size()));
  size_t a_stride = 1, b_stride = 1;
  for (size_t back = 1; back <= operands.shape.size(); ++back) {
    const size_t a_size = back <= a.size() ? size_t(a[a.size() - back]) : 1;
    const size_t b_size = back <= b.size() ? size_t(b[b.size() - back]) : 1;
    if (a_size != b_size && a_size != 1 && b_size != 1) {
      Fail("the inputs' shapes " + Describe(a) + " and " + Describe(b) + " do not match");
    }
    const size_t size = a_size == 1 ? b_size : a_size;
    operands.shape[operands.shape.size() - back] = int64_t(size);
    const bool a_repeats = a_size != size, b_repeats = b_size != size;
    if (operands.run_ == 1 && operands.outer_.empty()) {
      operands.a_repeats_ = a_repeats;
      operands.b_repeats_ = b_repeats;
    }
    const bool continues = a_repeats == operands.a_repeats_ && b_repeats == operands.b_repeats_;
    if (operands.outer_.empty() && (continues || size == 1)) {
      operands.run_ *= size;
    } else {
      operands.outer_.push_back({size, a_size == 1 ? 0 : a_stride, b_size == 1 ? 0 : b_stride});
    }
    a_stride *= a_size;
    b_stride *= b_size;
  }
  return operands;
}

Operands Operands::Slices(const Shape& packed, size_t axis, const Shape& a, const Shape& b) {
  const int64_t size = packed[axis], half = size / 2;
  const Shape &first = std::min(a, b), &second = std::max(a, b);
  const bool halves = first == Shape{0, half, 1} && second == Shape{half, size, 1};
  const bool alternate = first == Shape{0, size, 2} && second == Shape{1, size, 2};
  if (size % 2 != 0 || !(halves || alternate)) {
    Fail("gate_slice and value_slice do not divide axis " + std::to_string(axis) +
         " of the input's shape " + Describe(packed) + " in two");
  }
  Operands operands;
  operands.shape = packed;
  operands.shape[axis] = half;
  const size_t inner = ElementCount(packed, axis + 1), count = ElementCount(operands.shape);
  operands.a_start_ = size_t(a[0]) * inner;
  operands.b_start_ = size_t(b[0]) * inner;
  operands.interleaved_ = inner == 1 && (alternate || half == 1);
  operands.run_ = operands.interleaved_ ? count : halves ? size_t(half) * inner : inner;
  if (count > 0) {
    operands.outer_.push_back({count / operands.run_, 2 * operands.run_, 2 * operands.run_});
  }
  return operands;
}

void Operands::GatherRuns(const void* first, size_t bytes, size_t stride, size_t runs,
                          void* copies) {
  // A copy of a fixed size is one instruction, but it must not read past the last run.
  const size_t whole = RoundUp(bytes, kCopyStepBytes), end = (runs - 1) * stride + bytes;
  size_t run = 0;
  for (; run < runs && run * stride + whole <= end; ++run) {
    const void* from = Offset(first, run * stride);
    void* to = Offset(copies, run * bytes);
    for (size_t i = 0; i < bytes; i += kCopyStepBytes) {
      std::memcpy(Offset(to, i), Offset(from, i), kCopyStepBytes);
      // Without this barrier the compiler turns the loop into a call of memcpy.
      __asm__ volatile("");
    }
  }
  for (; run < runs; ++run) {
    std::memcpy(Offset(copies, run * bytes), Offset(first, run * stride), bytes);
  }
}

void Operands::Repeat(const void* element, size_t size, size_t count, void* copies) {
  std::memcpy(copies, element, size);
  for (size_t done = size, total = count * size; done < total; done *= 2) {
    std::memcpy(Offset(copies, done), copies, std::min(done, total - done));
  }
}

}  // namespace glufuse
