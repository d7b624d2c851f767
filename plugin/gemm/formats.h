// The ways of storing a matrix of weights. docs/ops.md has the layouts.
#pragma once

#include "gemm/row_encodings.h"

namespace glufuse {

// A block of quantized weights has a power of two of them, within these limits.
constexpr int64_t kMinBlockSize = 16, kMaxBlockSize = 1024;

// The sizes that the shapes of a format's tensors follow from.
struct MatrixSizes {
  size_t Blocks() const { return block_size ? CeilDiv(K, block_size) : 1; }

  size_t K, bits;
  size_t block_size;  // It is 0 if one block spans all of K, or if there are no blocks.
};

// One of a format's tensors. Its first axis counts the panels, and panel_shape gives the others.
struct Part {
  const char* name;
  Type type;  // If it is undefined, the tensor may have any float type.
  std::function<Shape(const MatrixSizes&)> panel_shape;
};

// The kernels for weights of one size.
struct Coding {
  size_t bits;  // It is 0 for floats, whose size follows from their type.
  Decoder (*decoder)(const InstructionSet&);
  // The microkernel for 8-bit rows, if there is one.
  Microkernel Int8Kernels::* int8_microkernel = nullptr;
  // The kernel for rows of digits, if there is one.
  DigitKernel DigitKernels::* digit_kernel = nullptr;
};

struct Format {
  const char* name;
  // The tensors, in the order of the pointers in Panel.
  std::vector<Part> parts;
  // In a format with blocks, each matrix chooses one of these by its bits. Others have only one.
  std::vector<Coding> codings;
  // The block sizes that a matrix can choose from, in ascending order, if the format has blocks.
  std::vector<int64_t> block_sizes = {};
  // The encoding of the rows that the decoders multiply.
  RowEncoding (*rows)(const InstructionSet&) = Float32Rows;
  // Whether single columns can be looked up, as a tied embedding does.
  bool allows_lookup = false;
  // Whether the original model passed these weights through a DequantizeLinear.
  bool is_from_dequantizer = false;
};

const std::vector<Format>& AllFormats();

}  // namespace glufuse
