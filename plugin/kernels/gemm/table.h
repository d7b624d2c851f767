// The kernels of the matrix product, as two tables for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

struct Activation;

// A panel's K is padded to a multiple of this, which is the number of 4-bit values in 32 bits.
constexpr size_t kKStep = 8;
// Rows are stored, and their products summed, in chunks of this much of K. It is fixed so that the
// order of the additions, and so every bit of the result, is the same under any plan.
constexpr size_t kChunkK = 128;
// 8-bit activations have one scale for each group of this many values, and rows are padded to it.
constexpr size_t kGroupSize = 32;
// If the weights' blocks have only this many values, so do the groups.
constexpr size_t kFineGroupSize = 16;
// Scales are prefetched two chunks ahead. Any further, and much of a small matrix would be missed.
constexpr size_t kBlocksAhead = 8;
// A panel of 16-bit integers holds them in pairs, and its K is padded to a multiple of this.
constexpr size_t kInt16KStep = 2 * kKStep;
// A chunk of 16-bit integers is scaled to stay within this Euclidean norm and this magnitude. The
// norm may reach 2^15.5, which is 46,340, and rounding adds at most sqrt(128) / 2 to it.
constexpr float kInt16MaxNorm = 46300, kInt16MaxValue = 32767;

// One row's part of one chunk. Encoded rows are laid out as [chunk][row].
struct FloatChunk {
  float values[kChunkK];
};
template <size_t Group>
struct Int8Chunk {
  // Of each eight values the even ones come first, to meet the low nibbles of four weight bytes.
  int8_t values[kChunkK];
  float scales[kChunkK / Group];
  int32_t corrections[kChunkK / Group];  // Each is minus eight times the sum of its group.
};
// An Int16Chunk overwrites the FloatChunk that it is made from.
struct Int16Chunk {
  int16_t values[kChunkK];
  float scale;
};

// A group of values as 24-bit integers with one scale, each written as three signed 8-bit digits.
// It overwrites the float32 values that it is made from. A group that digits would not suit keeps
// those values, and then `mark` holds the last of them.
struct DigitGroup {
  static constexpr size_t kDigits = 3, kHalves = kGroupSize / kFineGroupSize;
  static constexpr uint32_t kMark = 0x7f800001;  // a NaN

  int8_t digits[kDigits][kGroupSize];  // The most significant come first, ordered as in Int8Chunk.
  // For each half of the group, the sums of its top digits and of the rest of its integers.
  int32_t high_sums[kHalves], low_sums[kHalves];
  int32_t correction;  // minus eight times the sum of all its integers
  float scale;
  uint32_t unused;
  uint32_t mark;
};
static_assert(sizeof(DigitGroup) == kGroupSize * sizeof(float));

struct Panel {
  Type type;  // The type of the weights or, if those are quantized, of their scales.
  const void* weights;
  const void* scales;
  const void* zero_points;
  size_t block_size;  // a power of two
};

// A panel's sums become scale * sum + bias[column].
struct Affine {
  float scale;
  const float* bias;
};

// The epilogue that a float32 microkernel runs on its registers: out = affine(sums) + residual.
struct Destination {
  float* out;             // or null
  const float* residual;  // or null
  size_t stride;
  Affine affine;
  bool rectifies;  // Whether a ReLU comes last.
};

// Called when a register tile has its sums. Its stores drain while the next tile multiplies.
struct TileCallback {
  void (*call)(const void* context, size_t row, size_t rows);  // or null
  const void* context;
};

// sums[row][column] (+)= rows[row][0, k_count) . panel[k_begin, k_begin + k_count)[column]
struct Product {
  Panel panel;
  // How many of the panel's columns count. The other sums may be left as they are.
  size_t columns;
  size_t k_begin;  // A multiple of kChunkK.
  size_t k_count;  // A multiple of kKStep.
  const void* rows;
  size_t row_count;
  // These are in bytes. Kernels for Int8Chunks assume that the rows are adjacent.
  size_t row_stride, chunk_stride;
  // Whether the node's whole input is one row, which is then summed in several chains.
  bool single_row;
  float* sums;
  bool accumulate;
  float* decoded;       // Room for this part of the panel as float32, or null.
  uintptr_t next_read;  // Where the caller's next product starts reading weights.
  // Whether next_read is instead a fixed distance past this product's own start.
  bool streams;
  Destination destination;  // If it is set, the final results go there and not to `sums`.
  TileCallback on_tile_done;
};

using Microkernel = void (*)(const Product&);

// The kernels that read one format of weights.
struct Decoder {
  Microkernel multiply;
  void (*read_column)(const Panel&, size_t column, size_t K, float* out);
};

// The source of one chunk of some rows. If `weights` is set, each value is multiplied by its row's
// factor and then by its column's weight. If `bias` is set too, the row's mean is subtracted first
// and the column's bias is added last.
struct ChunkSource {
  Type type;
  const void* data;
  size_t stride;
  size_t rows, count;
  const float* factors;
  const float* weights;
  const float* means = nullptr;
  const float* bias = nullptr;
};

// A row becomes row / sqrt(mean(row^2) + epsilon) * weights. With a bias it is a layer
// normalization, which subtracts the row's mean first and adds the bias last.
struct Normalization {
  const float* weights;  // or null, for none
  float epsilon;
  const float* bias = nullptr;
};

// The normalized row, before its weights, is (row - mean) * factor.
struct RowStatistics {
  float mean, factor;
};

struct FloatKernels {
  size_t lanes;
  size_t tile_rows;  // how many rows `multiply` holds in registers

  void (*widen)(Type, const void* in, float* out, size_t count);
  RowStatistics (*statistics)(const float* row, size_t count, const Normalization&);
  // Applies a layer normalization in place.
  void (*normalize)(float* row, size_t count, const Normalization&);
  // Pads each row with zeros to a whole group.
  void (*copy_rows)(const ChunkSource&, FloatChunk* out);
  Decoder dense, four_bit, four_bit_with_float_zeros, eight_bit;
  // Applies an activation to one panel of sums, and multiplies by a second panel unless `value` is
  // null. Each output row has kPanelColumns values.
  void (*activate)(const Activation&, const float* gate, Affine gate_affine, const float* value,
                   Affine value_affine, size_t rows, float* out, size_t out_stride);
  void (*finish)(const float* sums, Affine, size_t rows, size_t columns, const float* residual,
                 Type, void* out, size_t out_stride);
};

// The kernels for 8-bit rows with one size of group.
struct Int8Kernels {
  // Quantizes kGroupSize values of each row, and writes them at index `k` of its Int8Chunk.
  void (*quantize)(const float* in, size_t in_stride, size_t rows, void* chunks, size_t k);
  Microkernel four_bit, eight_bit;
};

struct DigitKernel {
  Microkernel multiply;
  size_t max_rows;  // With more rows it is faster to decode the weights to float32.
  // Adds the squares of a panel's weights at each k to squares[k]. Returns how many are not zero.
  size_t (*add_squares)(const Panel&, size_t K, float* squares);
};

// Rounds the FloatChunks of some rows in place. `count` values of each are filled. Only digits need
// the values' shares, which gemm/weight_shares.h explains.
using RowRounder = void (*)(FloatChunk* chunks, size_t rows, size_t count, const float* shares);

struct DigitKernels {
  RowRounder encode;  // It makes DigitGroups.
  DigitKernel four_bit, four_bit_with_float_zeros, eight_bit;
};

struct IntegerKernels {
  Int8Kernels coarse, fine;
  DigitKernels digits;
  RowRounder round_rows;  // It makes Int16Chunks.
  Decoder sixteen_bit;
};

}  // namespace glufuse
