// The blocked loops of a gated MLP, for every weight format and instruction set.
// docs/workspace.md derives the sizes.
#pragma once

#include "ops/op.h"

namespace glufuse {

// One projection's packed weights.
struct Matrix {
  Type type;  // of the weights or, for 4-bit weights, of their scales
  size_t depth;
  const void* weights;
  const void* scales;
  const uint8_t* zero_points;
  size_t block_size;  // 0 unless the weights have 4 bits
  const float* bias;
};

struct MlpBlocking {
  size_t hidden_tile;
  size_t row_block;
  size_t workspace_bytes;
};

struct Mlp {
  const InstructionSet& set;
  Activation activation;
  float gate_scale, value_scale, output_scale;
  size_t input_size, hidden_size, output_size;
  bool integer;  // 8-bit activations and integer dot products
  MlpBlocking blocking;
};

// The least that one worker needs: the sums of one gate panel and one value panel.
size_t MlpWorkerBytes(size_t rows);
size_t MlpSharedBytes(const Mlp& mlp, size_t rows);

// `gate_value` alternates gate and value panels. All sizes have been validated.
void RunMlp(Context& context, const Mlp& mlp, const Matrix& gate_value, const Matrix& down,
            Type type, const void* x, void* y, size_t rows);

}  // namespace glufuse
