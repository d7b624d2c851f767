// The ways of storing a matrix of weights. docs/ops.md has the layouts.
#pragma once

#include <vector>

#include "host/host.h"
#include "kernels/dispatch.h"

namespace glufuse {

// How the rows that multiply a matrix are held.
enum class RowLayout { kFloat, kInt8, kFineInt8, kInt16 };

// The sizes that a format's tensors follow from.
struct MatrixSizes {
  size_t K, bits;
  size_t block_size;  // 0 if one block has the whole depth, or there are none

  size_t Blocks() const { return block_size ? CeilDiv(K, block_size) : 1; }
};

// One of a format's tensors. Its first axis counts the panels.
struct Part {
  const char* name;
  Type type;  // undefined for any float type
  Shape (*panel_shape)(const MatrixSizes&);
};

// A node's name has the suffix, and each of its matrices picks its row by the bits.
struct Format {
  const char* suffix;
  size_t bits;              // of a weight; 0 for floats
  std::vector<Part> parts;  // in the order of Panel's pointers
  Decoder (*decoder)(const InstructionSet&);
  RowLayout rows;  // that the decoder takes
  // What accuracy level 4 uses instead, if anything.
  Microkernel Int8Kernels::* int8_microkernel;
  std::vector<int64_t> block_sizes;  // that an attribute picks from, if any
  bool is_table;                     // whether an embedding can be tied to it
  // Whether one attribute `block_size` serves all the matrices, and there is none for the bits.
  bool is_uniform = false;
};

const std::vector<Format>& AllFormats();
// Those of the MLPs that format version 1 wrote.
const std::vector<Format>& Version1Formats();

// The format and extent of a node's matrix number `number`. `named` is any with the op's suffix.
std::pair<const Format*, MatrixSizes> ReadFormat(const Format& named, const Attributes& attributes,
                                                 size_t number, size_t K);

// What the matrices of a node share, on one instruction set.
struct RowEncoding {
  RowEncoding(const Format& named, const Attributes& attributes, size_t matrices,
              const InstructionSet& chosen);
  // For float weights.
  explicit RowEncoding(const InstructionSet& chosen) : set(chosen), rows(RowLayout::kFloat) {}

  // Null unless the rows have 8 bits.
  const Int8Kernels* int8() const {
    if (rows == RowLayout::kInt8) return &set.integers->coarse;
    return rows == RowLayout::kFineInt8 ? &set.integers->fine : nullptr;
  }
  Microkernel MicrokernelFor(const Format& format) const {
    return int8() ? int8()->*format.int8_microkernel : format.decoder(set).multiply;
  }

  size_t KStep() const { return rows == RowLayout::kInt16 ? kInt16KStep : kKStep; }
  size_t ChunkBytes() const {
    if (rows == RowLayout::kInt8) return sizeof(Int8Chunk<kGroupSize>);
    return rows == RowLayout::kFineInt8 ? sizeof(Int8Chunk<kFineGroupSize>) : sizeof(FloatChunk);
  }
  size_t RowBytes(size_t K) const { return CeilDiv(K, kChunkK) * ChunkBytes(); }

  const InstructionSet& set;
  RowLayout rows;
  // The session option that keeps the rows in float32, although the node was planned for 8 bits.
  const char* float_option = nullptr;
};

}  // namespace glufuse
