// The vector types, for the width that the instruction set's header has chosen.
#pragma once

#include <cstddef>
#include <cstdint>

// Every instruction set compiles the same names, so all vector code is in an anonymous namespace.
// Otherwise the linker could keep a copy that this processor cannot run.
namespace glufuse {
namespace {

constexpr size_t kLanes = GLUFUSE_LANES;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

#define GLUFUSE_INLINE inline __attribute__((always_inline))
// Test builds do not unroll their loops, which would take many minutes to compile.
#ifdef GLUFUSE_ROLLED
#define GLUFUSE_UNROLL _Pragma("GCC unroll 1")
#else
#define GLUFUSE_UNROLL _Pragma("GCC unroll 32")
#endif

template <class Vector>
GLUFUSE_INLINE Vector Load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
GLUFUSE_INLINE void Store(Vector vector, void* to) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Subtracting zero keeps every value, -0 included, so this compiles to a bare broadcast.
GLUFUSE_INLINE Floats Splat(float value) { return value - Floats{}; }

GLUFUSE_INLINE Ints LaneNumbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kNumbers);
}

}  // namespace
}  // namespace glufuse
