// Copies rows of queries, keys and values, and converts, rotates or transposes them on the way.
#pragma once

#include "kernels/attention/products.h"

namespace glufuse {
namespace {

template <class Body>
GLUFUSE_INLINE void WithAttentionFormat(Type type, Body body) {
  type == Type::kFloat32 ? body(Float32{}) : body(Float16{});
}

// This is not a std::pair, because the linker would share that type's code between instruction
// sets.
struct RotatedPair {
  Floats real, imaginary;
};

template <class From, class To>
GLUFUSE_INLINE void Rotate(const Rotation& rotation, size_t row, const typename From::Element* from,
                           Floats factor, typename To::Element* to) {
  const size_t pairs = rotation.pairs;
  const auto* cosines = static_cast<decltype(from)>(rotation.cosines) + row * pairs;
  const auto* sines = static_cast<decltype(from)>(rotation.sines) + row * pairs;
  ForEachVector(pairs, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const Floats cosine = Read<From>(cosines + i, lanes), sine = Read<From>(sines + i, lanes);
    const auto rotate = [&](Floats real, Floats imaginary) GLUFUSE_INLINE_LAMBDA {
      return RotatedPair{Fma(real, cosine, -(imaginary * sine)) * factor,
                         Fma(real, sine, imaginary * cosine) * factor};
    };
    if (!rotation.interleaved) {
      const auto [x, y] = rotate(Read<From>(from + i, lanes), Read<From>(from + pairs + i, lanes));
      Write<To>(x, to + i, lanes);
      return Write<To>(y, to + pairs + i, lanes);
    }
    const size_t first = Min(2 * lanes, kLanes), second = 2 * lanes - first;
    const Floats a = Read<From>(from + 2 * i, first), b = Read<From>(from + 2 * i + first, second);
    const auto [x, y] = rotate(Shuffle<Deinterleave<0>>(a, b), Shuffle<Deinterleave<1>>(a, b));
    Write<To>(Shuffle<Interleave<0>>(x, y), to + 2 * i, first);
    Write<To>(Shuffle<Interleave<1>>(x, y), to + 2 * i + first, second);
  });
}

template <class From, class To>
void CopyRowsAs(const RowCopy& copy) {
  const Floats factor = Splat(copy.factor);
  const size_t head_dim = copy.head_dim;
  const bool pads = copy.pads, is_all_rotated = 2 * copy.rotation.pairs == head_dim && !pads;
  const size_t count = is_all_rotated ? 0 : head_dim;
  for (size_t row = 0; row < copy.rows; ++row) {
    const auto* from = reinterpret_cast<const typename From::Element*>(
        static_cast<const char*>(copy.from) + row * copy.from_stride);
    auto* to =
        reinterpret_cast<typename To::Element*>(static_cast<char*>(copy.to) + row * copy.to_stride);
    const auto move = [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      Write<To>(Read<From>(from + i, lanes) * factor, to + i, pads ? kLanes : lanes);
    };
    // The loop is unrolled. Otherwise it is so short that its alignment in the code decides its
    // speed.
    Repeat<kUnrolled>(count / kLanes,
                      [&](size_t v) GLUFUSE_INLINE_LAMBDA { move(v * kLanes, kLanes); });
    if (count % kLanes) move(count / kLanes * kLanes, count % kLanes);
    if (copy.rotation.pairs) Rotate<From, To>(copy.rotation, row, from, factor, to);
  }
}

void CopyRows(const RowCopy& copy) {
  WithAttentionFormat(copy.from_type, [&](auto from) {
    WithAttentionFormat(copy.to_type,
                        [&](auto to) { CopyRowsAs<decltype(from), decltype(to)>(copy); });
  });
}

void TransposeRows(const ScatteredRows& in, float* out, size_t stride) {
  const Floats factor = Splat(in.factor);
  for (size_t top = 0; top < in.count; top += kLanes) {
    const float* rows[kLanes];
    GLUFUSE_UNROLL
    for (size_t i = 0; i < kLanes; ++i) rows[i] = in.rows[Min(top + i, in.count - 1)];
    ForEachVector(in.head_dim, [&](size_t left, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      Floats square[kLanes];
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) square[i] = Read<Float32>(rows[i] + left, lanes) * factor;
      Transpose(square);
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) Store(square[i], out + (left + i) * stride + top);
    });
  }
}

void ScaleTransposed(const Scores& scores, const FloatRows& totals, const float* factors,
                     const float* added, float* out, size_t out_stride) {
  ForEachVector(scores.rows, [&](size_t top, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const Floats factor = Read<Float32>(factors + top, lanes);
    for (size_t d = 0; d < totals.head_dim; ++d) {
      const size_t at = d * totals.stride + top;
      const Floats more = added ? Load<Floats>(added + at) : Floats{};
      Write<Float32>(Fma(Load<Floats>(totals.data + at), factor, more), out + d * out_stride + top,
                     lanes);
    }
  });
}

void UntransposeSums(const Scores& scores, const float* sums, size_t head_dim, float* out,
                     size_t stride) {
  for (size_t top = 0; top < scores.rows; top += kLanes) {
    for (size_t left = 0; left < head_dim; left += kLanes) {
      Floats square[kLanes];
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) {
        square[i] = Load<Floats>(sums + Min(left + i, head_dim - 1) * scores.stride + top);
      }
      Transpose(square);
      GLUFUSE_UNROLL
      for (size_t i = 0; i < kLanes; ++i) Store(square[i], out + (top + i) * stride + left);
    }
  }
}

void StoreRows(const FloatRows& sums, const ResultRows& out) {
  const size_t head_dim = sums.head_dim, stride = sums.stride, count = out.count;
  WithAttentionFormat(out.type, [&](auto format) GLUFUSE_INLINE_LAMBDA {
    using Format = decltype(format);
    const float* from = sums.data;
    for (size_t row = 0; row < count; ++row, from += stride) {
      auto* to = reinterpret_cast<typename Format::Element*>(out.rows[row]);
      const Floats factor = Splat(out.factors[row]);
      ForEachVector(head_dim, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        Write<Format>(Read<Float32>(from + i, lanes) * factor, to + i, lanes);
      });
    }
  });
}

float Largest(Type type, const void* data, size_t stride, size_t rows, size_t head_dim) {
  Ints largest = {};
  WithAttentionFormat(type, [&](auto format) {
    using Format = decltype(format);
    for (size_t row = 0; row < rows; ++row) {
      const auto* in = reinterpret_cast<const typename Format::Element*>(
          static_cast<const char*>(data) + row * stride);
      ForEachVector(head_dim, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        largest = kMaxBits(largest, (Ints)Abs(Read<Format>(in + i, lanes)));
      });
    }
  });
  return ((Floats)Reduce(largest, kMaxBits))[0];
}

}  // namespace
}  // namespace glufuse
