#include "projection/family.h"

#include "projection/kernel.h"

namespace glufuse {

void RegisterProjection(Registry& registry) {
  registry.AddPool("Linear", 24, LinearOp());
  registry.AddPool("MLP", 12, MlpOp());
  registry.AddPool("Embedding", 4, EmbeddingOp());
  registry.AddConstant("panel_columns", kPanelColumns);
  registry.AddConstant("k_step", kKStep);
  registry.AddConstant("chunk_k", kChunkK);
  registry.AddConstant("group_size", kGroupSize);
  registry.AddConstant("fine_group_size", kFineGroupSize);
  registry.AddConstant("float_chunk_bytes", sizeof(FloatChunk));
  registry.AddConstant("int8_chunk_bytes", sizeof(Int8Chunk<kGroupSize>));
  registry.AddConstant("decoded_chunk_bytes", kDecodedChunkBytes);
  registry.AddConstant("min_worker_bytes_per_row", MinWorkerBytes(1));
  registry.AddConstant("max_matrix_size", kMaxMatrixSize);
  registry.AddConstant("max_row_block", kMaxRowBlock);
  registry.AddConstant("max_projections", kMaxProjections);
  registry.AddConstant("integer_accuracy_level", kIntegerAccuracyLevel);
  registry.AddConstant("min_block_size", kMinBlockSize);
  registry.AddConstant("max_block_size", kMaxBlockSize);
  registry.AddConstant("int16_k_step", kInt16KStep);
  registry.AddConstant("int16_max_norm", size_t(kInt16MaxNorm));
  registry.AddConstant("int16_max_value", size_t(kInt16MaxValue));
}

}  // namespace glufuse
