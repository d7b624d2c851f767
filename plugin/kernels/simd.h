// Vector helpers that are the same at every width. The instruction set's header supplies:
// - the tile sizes, Fma, and Min and Max, which give their second operand if either is NaN;
// - kDigitRows4 and kDigitRows8: up to how many rows digits beat float32, for 4- and 8-bit weights;
// - the 8- and 16-bit loads and stores;
// - Dot: each lane's four weights times its four signed bytes, summed between DotBegin and DotEnd
//   over at most one group. Weights have 4 bits, or 8 if GLUFUSE_DOT_BYTE_OFFSET is defined; Dot
//   then takes each byte XOR that offset, and multiplies by the byte less the offset. If no
//   instruction does this, GLUFUSE_EMULATES_DOT is defined;
// - DotPairs: each lane's two 16-bit weights, after ArrangePairs, times its two 16-bit values.
#pragma once

#include <utility>

#include GLUFUSE_ISA_HEADER
#include "kernels/kernels.h"

namespace glufuse {
namespace {

constexpr size_t kPanelVectors = kPanelColumns / kLanes;
static_assert(kTileRows <= kMaxTileRows);

constexpr size_t Min(size_t a, size_t b) { return a < b ? a : b; }

// These clamp x, and pass a NaN in x on.
GLUFUSE_INLINE Floats AtMost(Floats x, Floats high) { return Min(high, x); }
GLUFUSE_INLINE Floats AtLeast(Floats x, Floats low) { return Max(low, x); }

GLUFUSE_INLINE Floats Abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
GLUFUSE_INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this rounds a float below 2^22 to an integer, and leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Computes sum += a * b in the sum's own register. If GCC may choose the form of the FMA, it moves
// and spills a tile's sums.
GLUFUSE_INLINE void Accumulate(Floats& sum, Floats a, Floats b) {
#ifdef GLUFUSE_HAS_FMA231
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = Fma(a, b, sum);
#endif
}

// Keeps a loaded vector in a register. Otherwise GCC loads it again for each use.
template <class Vector>
GLUFUSE_INLINE Vector InRegister(Vector x) {
#ifdef GLUFUSE_HAS_FMA231
  __asm__("" : "+v"(x));
#endif
  return x;
}

// Call this on a sum after its loop. Otherwise GCC gives the sum a second register there, and
// spills within the loop.
GLUFUSE_INLINE void Settle([[maybe_unused]] Floats& sum) {
#ifdef GLUFUSE_HAS_FMA231
  __asm__ volatile("" : "+v"(sum));
#endif
}

// Keeps an address in one register. Otherwise the compiler holds a separate offset for each
// unrolled step.
template <class Address>
GLUFUSE_INLINE void Pin(Address& address) {
  __asm__ volatile("" : "+r"(address));
}

// It takes an address and not a pointer, because the address may lie past the end of the tensor.
template <int CacheLevel>
GLUFUSE_INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - CacheLevel);
}

struct Float32 {
  using Element = float;
  static GLUFUSE_INLINE Floats Read(const float* from) { return Load<Floats>(from); }
  static GLUFUSE_INLINE void Write(Floats values, float* to) { Store(values, to); }
};

struct Float16 {
  using Element = uint16_t;
  static GLUFUSE_INLINE Floats Read(const uint16_t* from) { return LoadFloat16(from); }
  static GLUFUSE_INLINE void Write(Floats values, uint16_t* to) { StoreFloat16(values, to); }
};

struct Bfloat16 {
  using Element = uint16_t;
  static GLUFUSE_INLINE Floats Read(const uint16_t* from) { return (Floats)(Load16(from) << 16); }
  static GLUFUSE_INLINE void Write(Floats values, uint16_t* to) {
    const Words bits = (Words)values;
    const Words nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    Store16((values != values ? bits | 0x400000 : nearest_even) >> 16, to);
  }
};

#ifndef GLUFUSE_HAS_HALVES
GLUFUSE_INLINE Words HighHalves(Words words) { return words & 0xffff0000; }
GLUFUSE_INLINE Words LowHalves(Words words) { return words << 16; }
#endif

#ifndef GLUFUSE_HAS_MASKS
// These load and store less than a whole vector.
GLUFUSE_INLINE Words LoadBytes(const void* from, size_t bytes) {
  Words words = {};
  __builtin_memcpy(&words, from, bytes);
  return words;
}

GLUFUSE_INLINE void StoreBytes(Words words, void* to, size_t bytes) {
  __builtin_memcpy(to, &words, bytes);
}
#endif

// Reads the first `lanes` elements. A tail then goes through the same arithmetic as a full vector,
// and so gets the same bits.
template <class Format>
GLUFUSE_INLINE Floats Read(const typename Format::Element* from, size_t lanes) {
  if (lanes == kLanes) return Format::Read(from);
  const Words padded = LoadBytes(from, lanes * sizeof *from);
  return Format::Read(reinterpret_cast<decltype(from)>(&padded));
}

template <class Format>
GLUFUSE_INLINE void Write(Floats values, typename Format::Element* to, size_t lanes) {
  if (lanes == kLanes) return Format::Write(values, to);
  Words padded = {};
  Format::Write(values, reinterpret_cast<decltype(to)>(&padded));
  StoreBytes(padded, to, lanes * sizeof *to);
}

#define GLUFUSE_INLINE_LAMBDA __attribute__((always_inline))

// Computes sum(row, v) += scalar(row) * vector(v). The scalars or the vectors, whichever are fewer,
// stay in registers.
template <size_t Rows, size_t Vectors, class Sum, class Scalar, class Vector>
GLUFUSE_INLINE void AddOuterProduct(Sum sum, Scalar scalar, Vector vector) {
  constexpr bool kHoldsRows = Rows < Vectors;
  Floats scalars[Rows], vectors[Vectors];
  GLUFUSE_UNROLL
  for (size_t v = 0; v < (kHoldsRows ? 0 : Vectors); ++v) vectors[v] = InRegister(vector(v));
  GLUFUSE_UNROLL
  for (size_t i = 0; i < Rows * Vectors; ++i) {
    const size_t row = kHoldsRows ? i % Rows : i / Vectors, v = kHoldsRows ? i / Rows : i % Vectors;
    if (v == 0) scalars[row] = Splat(scalar(row));
    if (kHoldsRows && row == 0) vectors[v] = InRegister(vector(v));
    Accumulate(sum(row, v), scalars[row], vectors[v]);
  }
}

// Calls step(index, lanes) for each full vector, then for the tail.
template <class Step>
GLUFUSE_INLINE void ForEachVector(size_t count, Step step) {
  size_t index = 0;
  for (; index + kLanes <= count; index += kLanes) step(index, kLanes);
  if (index < count) step(index, count % kLanes);
}

template <class Format>
GLUFUSE_INLINE void WidenAs(const typename Format::Element* in, float* out, size_t count) {
  // Each iteration takes several vectors. Otherwise the loop's own branch would make it slower than
  // a memcpy.
  constexpr size_t kUnrolledFloats = 4 * kLanes;
  for (; count >= kUnrolledFloats;
       count -= kUnrolledFloats, in += kUnrolledFloats, out += kUnrolledFloats) {
    for (size_t i = 0; i < kUnrolledFloats; i += kLanes) Store(Format::Read(in + i), out + i);
  }
  ForEachVector(count, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    Write<Float32>(Read<Format>(in + i, lanes), out + i, lanes);
  });
}

template <class Body>
GLUFUSE_INLINE void WithFormat(Type type, Body body) {
  if (type == Type::kFloat32) return body(Float32{});
  if (type == Type::kFloat16) return body(Float16{});
  body(Bfloat16{});
}

// Calls body with min(rows, Limit) as a compile-time constant, and returns that constant. Without
// EverySize it is rounded down to 1, 2, 3, 4, 6, 8, 12 or kTileRows, which halves the time to
// compile.
template <size_t Limit, bool EverySize, class Body>
GLUFUSE_INLINE size_t WithConstant(size_t rows, Body body) {
  if constexpr (EverySize || Limit <= 4 || Limit % 4 == 0 || Limit == 6 || Limit == kTileRows) {
    if (rows >= Limit) return body(std::integral_constant<size_t, Limit>{}), Limit;
  }
  if constexpr (Limit > 1) return WithConstant<Limit - 1, EverySize>(rows, body);
  return 0;
}

// Lane i of the result is lane Pick::At(i) of a followed by b.
template <class Pick, size_t... Lane>
GLUFUSE_INLINE Floats Shuffle(Floats a, Floats b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::At(Lane)...);
#else
  return __builtin_shuffle(a, b, Words{Pick::At(Lane)...});
#endif
}

template <class Pick>
GLUFUSE_INLINE Floats Shuffle(Floats a, Floats b) {
  return Shuffle<Pick>(a, b, std::make_index_sequence<kLanes>{});
}

template <size_t Distance>
struct Swap {
  static constexpr uint32_t At(size_t lane) { return uint32_t(lane ^ Distance); }
};

// Combines all SIMD lanes, and leaves the result in every lane.
template <size_t Distance = kLanes / 2, class Vector, class Combine>
GLUFUSE_INLINE Vector Reduce(Vector x, Combine combine) {
  x = combine(x, (Vector)Shuffle<Swap<Distance>>((Floats)x, (Floats)x));
  if constexpr (Distance > 1) x = Reduce<Distance / 2>(x, combine);
  return x;
}

// Compares magnitudes by their bits, in which infinity and NaN are the largest.
constexpr auto kMaxBits = [](Ints a, Ints b) GLUFUSE_INLINE_LAMBDA { return a > b ? a : b; };
constexpr auto kPlus = [](auto a, auto b) GLUFUSE_INLINE_LAMBDA { return a + b; };

// Interleaves the first or the second half of the lanes of a and b.
template <size_t Half>
struct Interleave {
  static constexpr uint32_t At(size_t lane) {
    return uint32_t((Half * kLanes + lane) / 2 + lane % 2 * kLanes);
  }
};

template <size_t Parity>
struct Deinterleave {
  static constexpr uint32_t At(size_t lane) { return uint32_t(2 * lane + Parity); }
};

// Exchanges the two off-diagonal blocks of each square of 2 * Size rows and lanes.
template <size_t Size, bool Lower>
struct SwapBlocks {
  static constexpr uint32_t At(size_t lane) {
    const size_t from_other = lane & Size ? kLanes - Size : 0;
    return uint32_t(lane + from_other + (Lower ? Size : 0));
  }
};

template <size_t Size = kLanes / 2>
GLUFUSE_INLINE void Transpose(Floats (&square)[kLanes]) {
  GLUFUSE_UNROLL
  for (size_t row = 0; row < kLanes; ++row) {
    if (row & Size) continue;
    const Floats upper = square[row], lower = square[row + Size];
    square[row] = Shuffle<SwapBlocks<Size, false>>(upper, lower);
    square[row + Size] = Shuffle<SwapBlocks<Size, true>>(upper, lower);
  }
  if constexpr (Size > 1) Transpose<Size / 2>(square);
}

}  // namespace
}  // namespace glufuse
