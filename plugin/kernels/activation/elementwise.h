// Swish and the GLUs over contiguous runs, a tile at a time.
#pragma once

#include "kernels/activation/table.h"
#include "kernels/activations.h"

namespace glufuse {
namespace {

void Swish(const Activation& activation, Type type, const void* input, void* output, size_t count,
           size_t tile) {
  WithFormat(type, [&](auto format) {
    using Format = decltype(format);
    using Element = typename Format::Element;
    const auto swish = MakeSwish(activation.params);
    for (size_t start = 0; start < count; start += tile) {
      const Element* in = static_cast<const Element*>(input) + start;
      Element* out = static_cast<Element*>(output) + start;
      ForEachVector(Min(tile, count - start), [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
        Write<Format>(swish(Read<Format>(in + i, lanes)), out + i, lanes);
      });
    }
  });
}

template <class Format, class Function>
GLUFUSE_INLINE void GluSeparate(Function function, const float* gate, const float* value,
                                typename Format::Element* out, size_t count) {
  ForEachVector(count, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const Floats result = function(Read<Float32>(gate + i, lanes), Read<Float32>(value + i, lanes));
    Write<Format>(result, out + i, lanes);
  });
}

template <class Format, class Function>
GLUFUSE_INLINE void GluInterleaved(Function function, const float* pairs, bool gate_first,
                                   typename Format::Element* out, size_t count) {
  ForEachVector(count, [=](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
    const size_t low_lanes = Min(2 * lanes, kLanes);
    const Floats low = Read<Float32>(pairs + 2 * i, low_lanes);
    const Floats high = Read<Float32>(pairs + 2 * i + low_lanes, 2 * lanes - low_lanes);
    const Floats even = Shuffle<Deinterleave<0>>(low, high),
                 odd = Shuffle<Deinterleave<1>>(low, high);
    Write<Format>(function(gate_first ? even : odd, gate_first ? odd : even), out + i, lanes);
  });
}

// Returns a tile as float32: in place if it is float32 already, and otherwise widened into the
// scratch.
template <class Format>
GLUFUSE_INLINE const float* AsFloats(const typename Format::Element* in, size_t count,
                                     float* scratch, size_t offset) {
  if constexpr (sizeof *in == sizeof(float)) {
    return in;
  } else {
    WidenAs<Format>(in, scratch + offset, count);
    return scratch + offset;
  }
}

template <class Format, class Function>
void GluTiles(const Function function, const GluRun run) {
  using Element = typename Format::Element;
  const Element* gate = static_cast<const Element*>(run.gate);
  const Element* value = static_cast<const Element*>(run.value);
  for (size_t start = 0; start < run.count; start += run.tile) {
    const size_t count = Min(run.tile, run.count - start);
    Element* out = static_cast<Element*>(run.out) + start;
    if (run.interleaved) {
      const Element* pairs = (gate < value ? gate : value) + 2 * start;
      GluInterleaved<Format>(function, AsFloats<Format>(pairs, 2 * count, run.scratch, 0),
                             gate < value, out, count);
    } else {
      const float* gates = AsFloats<Format>(gate + start, count, run.scratch, 0);
      const float* values = AsFloats<Format>(value + start, count, run.scratch, count);
      GluSeparate<Format>(function, gates, values, out, count);
    }
  }
}

void Glu(const Activation& activation, const GluRun& run) {
  WithGatedActivation</*OnlyGlus=*/true>(activation, [&](auto function) {
    WithFormat(run.type, [&](auto format) { GluTiles<decltype(format)>(function, run); });
  });
}

}  // namespace
}  // namespace glufuse
