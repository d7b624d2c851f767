// What all the vector code shares with the ops. The two meet at plain pointers, in one table of
// functions for each family and instruction set. No kernel allocates, validates or starts a thread.
#pragma once

#include <cstddef>
#include <cstdint>

// Each kernels/*/<prefix>_kernels.cc is compiled once for each instruction set, and defines its
// table under this name, such as float_avx2. kernels/dispatch.h finds it again.
#define GLUFUSE_TABLE(prefix) GLUFUSE_TABLE_FOR(prefix, GLUFUSE_TARGET)
#define GLUFUSE_TABLE_FOR(prefix, target) GLUFUSE_JOIN(prefix, target)
#define GLUFUSE_JOIN(prefix, target) prefix##_##target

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
// The sets of the L1 cache usually repeat every 4 KiB. Rows that lie a multiple of this many floats
// apart therefore use only two of them.
constexpr size_t kCollidingStride = 512;

// Weights are stored in panels of this many columns, whatever the SIMD width.
constexpr size_t kPanelColumns = 32;
// No instruction set has more rows in a register tile.
constexpr size_t kMaxTileRows = 12;

}  // namespace glufuse
