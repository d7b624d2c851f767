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
  kFloat16 = 10,
  kBfloat16 = 16,
};

enum class Gate { kSwish, kClampedSwish, kRelu, kGelu, kTanhGelu };

struct Activation {
  Gate gate = Gate::kSwish;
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
constexpr size_t kDepthStep = 8;
// Rows are stored, and their products summed, in chunks of this depth. It is fixed so that the
// order of the additions, and so every bit of the result, is the same under any plan.
constexpr size_t kChunkDepth = 128;
// 8-bit activations have one scale for each group of this many values.
constexpr size_t kGroupDepth = 32;
constexpr size_t kChunkGroups = kChunkDepth / kGroupDepth;

// One row's share of one chunk. Rows are laid out as [chunk][row].
struct FloatChunk {
  float values[kChunkDepth];
};
struct Int8Chunk {
  // Of each eight values the even ones come first, to meet the low nibbles of four weight bytes.
  int8_t values[kChunkDepth];
  float scales[kChunkGroups];
  int32_t corrections[kChunkGroups];  // minus the group's sum, times 8 without zero points
};

struct Panel {
  Type type;  // of the weights or, for 4-bit weights, of their scales
  const void* weights;
  const void* scales;          // null unless the weights have 4 bits
  const uint8_t* zero_points;  // null means 8
  size_t block_size;
};

// sums[row][column] (+)= rows[row][0, depth) . panel[begin, begin + depth)[column]
struct Product {
  Panel panel;
  size_t begin;  // a multiple of kChunkDepth
  size_t depth;  // a multiple of kDepthStep
  const void* rows;
  size_t row_count;
  bool lone_row;  // the whole input has one row, which is summed in several chains
  float* sums;
  bool accumulate;
  float* decoded;       // room for one chunk of the panel as float32, or null
  uintptr_t next_read;  // where the caller's next product starts reading weights
};

// A panel's sums become scale * sum + bias[column].
struct Affine {
  float scale;
  const float* bias;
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
  size_t tile_rows;  // how many rows `multiply` holds in registers
  void (*swish)(const Activation&, Type, const void* in, void* out, size_t count, size_t tile);
  void (*glu)(const Activation&, const GluRun&);
  void (*widen)(Type, const void* in, float* out, size_t count);
  void (*multiply)(const Product&);
  // Gates one panel of sums by another; each output row has kPanelColumns values.
  void (*activate)(const Activation&, const float* gate, Affine gate_affine, const float* value,
                   Affine value_affine, size_t rows, float* out, size_t out_stride);
  void (*finish)(const float* sums, Affine, size_t rows, size_t columns, Type, void* out,
                 size_t out_stride);
  // Scans along each of `rows` rows, `segment` elements at a time.
  void (*scan_rows)(const Scan&, size_t rows, size_t segment);
  // Scans down each of `columns` columns. 16-bit types need one float of `sums` for each.
  void (*scan_columns)(const Scan&, size_t columns, float* sums);
  int64_t (*xor_sum)(const int16_t* a, const int16_t* b, size_t count, size_t tile);
};

struct IntegerKernels {
  // Quantizes kGroupDepth values of each row into group `group` of its chunk.
  void (*quantize)(const float* in, size_t in_stride, size_t rows, Int8Chunk* out, size_t group,
                   bool zero_points);
  void (*multiply)(const Product&);
};

}  // namespace glufuse
