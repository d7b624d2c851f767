// The ways of storing a matrix of weights. docs/ops.md has the layouts.
#pragma once

#include <vector>

#include "host/host.h"
#include "kernels/dispatch.h"

namespace glufuse {

// How the rows that multiply a matrix are held.
struct RowLayout {
  bool is_quantized;
  int implied_zero_point;  // of the weights, which the rows' corrections then take in

  size_t ChunkBytes() const { return is_quantized ? sizeof(Int8Chunk) : sizeof(FloatChunk); }
  size_t RowBytes(size_t depth) const { return CeilDiv(depth, kChunkDepth) * ChunkBytes(); }
};

// One of a format's tensors. Its first axis counts the panels.
struct Part {
  const char* name;
  bool is_float;  // of any float type; otherwise bytes
  const void* Panel::* member;
  Shape (*panel_shape)(size_t depth, size_t block_size);
};

struct Format {
  const char* suffix;                // of an op's name
  std::vector<Part> parts;           // in the order of Panel's pointers
  std::vector<int64_t> block_sizes;  // none, unless the weights are quantized
  Decoder FloatKernels::* decoder;
  // What accuracy level 4 uses instead, if the format has levels.
  Microkernel IntegerKernels::* integer_microkernel;
  RowLayout integer_rows;
};

const std::vector<Format>& AllFormats();

// A format with a node's choices, on one instruction set.
struct Method {
  Method(const Format& format, const Attributes& attributes, const InstructionSet& set);

  const Format& format;
  const InstructionSet& set;
  size_t block_size = 0;
  Microkernel multiply;
  RowLayout rows = {false, 0};
};

}  // namespace glufuse
