// The ways of holding the rows that multiply a matrix, which are the left operand of a product.
#pragma once

#include "host/host.h"
#include "kernels/dispatch.h"

namespace glufuse {

// One encoding, with its kernels on one instruction set. The defaults suit float32 rows.
struct RowEncoding {
  size_t RowBytes(size_t K) const { return CeilDiv(K, kChunkK) * chunk_bytes; }

  const FloatKernels* floats;
  // The size of one row's part of one chunk.
  size_t chunk_bytes = sizeof(FloatChunk);
  // The size of a value as it is first written into a chunk.
  size_t value_bytes = sizeof(float);
  // The microkernels take K in multiples of this.
  size_t k_step = kKStep;
  // Whether plain float32 rows can be multiplied where they lie.
  bool reads_in_place = false;
  // Whether its microkernels can run a plain epilogue themselves, as Destination describes.
  bool fills_destination = true;
  // Encoding this many values costs as much as one element of an activation.
  size_t values_per_element = 1;
  // How many tasks a step with many rows aims for. Each task reads all of its rows, so more tasks
  // cost time unless the rows are small.
  size_t wanted_tasks = 32;
  // How far ahead a streamed panel is prefetched, in bytes. At 20 GB/s and a latency of 100 ns,
  // 2 KiB are in flight. A distance near that competes with the hardware prefetcher.
  size_t prefetch_distance = 8192;
  // Whether each task first prefetches that much of its own start.
  bool prefetches_start = false;
  // If set, each group of values is quantized as it is written, and these microkernels replace
  // those of the weights' decoder.
  const Int8Kernels* int8 = nullptr;
  // If set, values are written as float32, and this rounds each chunk once it is complete.
  RowRounder round_rows = nullptr;
};

// Panels of codes are small, so the usual distance would leave much of each task unprefetched.
constexpr size_t kCodesPrefetchDistance = 3072;

inline RowEncoding Float32Rows(const InstructionSet& set) {
  return {.floats = set.floats, .reads_in_place = true, .values_per_element = 2};
}

inline RowEncoding Int8Rows(const InstructionSet& set) {
  return {.floats = set.floats,
          .chunk_bytes = sizeof(Int8Chunk<kGroupSize>),
          .value_bytes = 1,
          .fills_destination = false,
          .wanted_tasks = 64,
          .prefetch_distance = kCodesPrefetchDistance,
          .prefetches_start = true,
          .int8 = &set.integers->coarse};
}

// For weights whose blocks are smaller than the usual group.
inline RowEncoding FineInt8Rows(const InstructionSet& set) {
  RowEncoding encoding = Int8Rows(set);
  encoding.chunk_bytes = sizeof(Int8Chunk<kFineGroupSize>);
  encoding.int8 = &set.integers->fine;
  return encoding;
}

// For a few rows that need float32 accuracy, and quantized weights.
inline RowEncoding DigitRows(const InstructionSet& set) {
  return {.floats = set.floats,
          .fills_destination = false,
          .prefetch_distance = kCodesPrefetchDistance,
          .prefetches_start = true,
          .round_rows = set.integers->digits.encode};
}

inline RowEncoding Int16Rows(const InstructionSet& set) {
  // With 512-bit vectors, the shorter distance was measured to stream a tenth faster.
  const bool is_wide = set.floats->lanes * sizeof(float) == kCacheLine;
  return {.floats = set.floats,
          .k_step = kInt16KStep,
          .prefetch_distance = is_wide ? 3072u : 8192u,
          .round_rows = set.integers->round_rows};
}

}  // namespace glufuse
