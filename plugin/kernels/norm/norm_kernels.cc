// Compiled once for each instruction set.
#include "kernels/norm/table.h"

namespace glufuse {
namespace {

// Stores finish(normalized, index, lanes) for each vector, where `index` counts from the first row.
template <class Finish>
GLUFUSE_INLINE void NormalizeRows(const RmsRows norm, Finish finish) {
  for (size_t start = 0; start < norm.rows * norm.size; start += norm.size) {
    Floats squares = {};
    ForEachVector(norm.size, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const Floats x = Read<Float32>(norm.x + start + i, lanes);
      squares = Fma(x, x, squares);
    });
    const float factor =
        1 / __builtin_sqrtf(Reduce(squares, kPlus)[0] / float(norm.size) + norm.epsilon);
    ForEachVector(norm.size, [&](size_t i, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      const Floats x = Read<Float32>(norm.x + start + i, lanes) * factor;
      Write<Float32>(finish(x * Read<Float32>(norm.weights + i, lanes), start + i, lanes),
                     norm.out + start + i, lanes);
    });
  }
}

void Rms(const RmsRows& norm) {
  NormalizeRows(norm, [](Floats x, size_t, size_t) GLUFUSE_INLINE_LAMBDA { return x; });
}

void GatedRms(const RmsRows& norm, const Activation& activation, const float* gates) {
  WithActivation(activation, [&](const auto function) {
    NormalizeRows(norm, [=](Floats x, size_t index, size_t lanes) GLUFUSE_INLINE_LAMBDA {
      return x * function(Read<Float32>(gates + index, lanes));
    });
  });
}

}  // namespace

extern const NormKernels GLUFUSE_TABLE(norm) = {.rms = Rms, .gated_rms = GatedRms};

}  // namespace glufuse
