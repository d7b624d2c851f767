// The boundary between the ops and the vector code: plain pointers and one table per
// instruction set. Nothing here allocates, validates or starts a thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace glufuse {

// ONNX's element type codes.
enum class Type : int {
  kUndefined = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBfloat16 = 16,
};

constexpr size_t kCacheLine = 64;

// The values are those of a node's attribute `activation`.
enum class Gate { kNone = 0, kSwish = 1, kClampedSwish = 2, kRelu = 3, kGelu = 4, kTanhGelu = 5 };

struct Activation {
  Gate gate = Gate::kNone;
  float alpha = 1;
  float gate_max = 0;
  float value_min = 0;
  float value_max = 0;
  float value_offset = 0;
};

// out[i] = act(gate[i]) * value[i]. Interleaved operands are the even and odd elements of one
// array, so `gate` and `value` are then one element apart.
struct GluRun {
  Type type;
  bool interleaved;
  const void* gate;
  const void* value;
  void* out;
  size_t count;
  size_t tile;
  float* scratch;  // 2 * min(tile, count) floats; 16-bit types only
};

// Weights are stored in panels of this many columns, whatever the vector width.
constexpr size_t kPanelColumns = 32;
// A panel's depth is a multiple of this: the 4-bit values in one 32-bit word.
constexpr size_t kKStep = 8;
// Rows are stored, and their products summed, in chunks of this depth. It is fixed so that the
// order of the additions, and so every bit of the result, is the same under any plan.
constexpr size_t kChunkK = 128;
// 8-bit activations have one scale for each group of this many values, and rows are padded to it.
constexpr size_t kGroupSize = 32;
// Unless the weights' blocks are as small as this.
constexpr size_t kFineGroupSize = 16;
// A panel of 16-bit integers holds them in pairs, and its depth is a multiple of this.
constexpr size_t kInt16KStep = 2 * kKStep;
// No instruction set holds more rows in registers.
constexpr size_t kMaxTileRows = 12;

// One row's share of one chunk. Rows are laid out as [chunk][row].
struct FloatChunk {
  float values[kChunkK];
};
template <size_t Group>
struct Int8Chunk {
  // Of each eight values the even ones come first, to meet the low nibbles of four weight bytes.
  int8_t values[kChunkK];
  float scales[kChunkK / Group];
  int32_t corrections[kChunkK / Group];  // minus eight times the group's sum
};
// It takes the place of the FloatChunk that it is made from.
struct Int16Chunk {
  int16_t values[kChunkK];
  float scale;
};

struct Panel {
  Type type;  // of the weights or, if those are quantized, of their scales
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
};

// Called when some rows have their sums. What it stores drains while the next rows multiply.
struct TileCallback {
  void (*call)(const void* context, size_t row, size_t rows);  // or null
  const void* context;
};

// sums[row][column] (+)= rows[row][0, depth) . panel[begin, begin + depth)[column]
struct Product {
  Panel panel;
  size_t columns;  // of the panel that count. The others' sums may be left as they are.
  size_t k_begin;  // a multiple of kChunkDepth
  size_t k_count;  // a multiple of kDepthStep
  const void* rows;
  size_t row_count;
  size_t row_stride, chunk_stride;  // in bytes. Int8Chunks are adjacent.
  bool single_row;  // the whole input has one row, which is summed in several chains
  float* sums;
  bool accumulate;
  float* decoded;           // room for this depth of the panel as float32, or null
  uintptr_t next_read;      // where the caller's next product starts reading weights
  bool streams;             // next_read is instead a fixed distance past this product's own start
  Destination destination;  // takes the place of `sums` at the end
  TileCallback on_tile_done;
};

using Microkernel = void (*)(const Product&);

// What reads one format of weights.
struct Decoder {
  Microkernel multiply;
  void (*read_column)(const Panel&, size_t column, size_t k_count, float* out);
};

// One chunk's worth of some rows. With `weights`, a value is multiplied by its row's factor and
// then by its column's weight.
struct ChunkSource {
  Type type;
  const void* data;
  size_t stride;
  size_t rows, count;
  const float* factors;
  const float* weights;
};

struct Scan {
  Type type;
  bool exclusive;
  bool reverse;
  const void* in;
  void* out;
  size_t length;  // along the axis
  size_t stride;  // between rows
};

struct FloatKernels {
  size_t lanes;
  size_t tile_rows;  // how many rows `multiply` holds in registers
  void (*swish)(const Activation&, Type, const void* in, void* out, size_t count, size_t tile);
  void (*glu)(const Activation&, const GluRun&);
  void (*widen)(Type, const void* in, float* out, size_t count);
  float (*sum_squares)(const float* in, size_t count);
  // Pads each row with zeros to a whole group.
  void (*copy_rows)(const ChunkSource&, FloatChunk* out);
  Decoder dense, four_bit, four_bit_with_float_zeros, eight_bit;
  // Gates one panel of sums by another, or by 1 if that is null. Each output row has kPanelColumns
  // values.
  void (*activate)(const Activation&, const float* gate, Affine gate_affine, const float* value,
                   Affine value_affine, size_t rows, float* out, size_t out_stride);
  void (*finish)(const float* sums, Affine, size_t rows, size_t columns, const float* residual,
                 Type, void* out, size_t out_stride);
  // Scans along each of `rows` rows, `segment` elements at a time.
  void (*scan_rows)(const Scan&, size_t rows, size_t segment);
  // Scans down each of `columns` columns. 16-bit types need one float of `sums` for each.
  void (*scan_columns)(const Scan&, size_t columns, float* sums);
  int64_t (*xor_sum)(const int16_t* a, const int16_t* b, size_t count, size_t tile);
};

// For one size of group.
struct Int8Kernels {
  // Quantizes kGroupDepth values of each row, to depth `k` of its Int8Chunk.
  void (*quantize)(const float* in, size_t in_stride, size_t rows, void* chunks, size_t k);
  Microkernel four_bit, eight_bit;
};

struct IntegerKernels {
  Int8Kernels coarse, fine;
  // Turns each FloatChunk, of which `count` values are filled, into an Int16Chunk.
  void (*round_rows)(FloatChunk* chunks, size_t rows, size_t count);
  Decoder sixteen_bit;
};

}  // namespace glufuse
