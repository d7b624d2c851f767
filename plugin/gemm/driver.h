// The blocking of a matrix product, and its tasks over rows and columns, for every weight format
// and instruction set. No sum is split between tasks, so the result never depends on the blocking.
#pragma once

#include "gemm/epilogues.h"
#include "host/workers.h"

namespace glufuse {

constexpr size_t kPanelRowBytes = kPanelColumns * sizeof(float);
constexpr size_t kDecodedChunkBytes = kChunkK * kPanelRowBytes;
// A job has one matrix, or two for the gate and the value of a GLU.
constexpr size_t kMaxJobMatrices = 2;

// A product to compute: the rows of a block times a range of panels of one or two matrices.
struct Job {
  const Matrix* matrices;
  size_t count;
  size_t first_panel, panels;
  const Epilogue* epilogue;  // Null if later jobs still have to add to the sums.
  size_t k_begin = 0;
  // If set, it carries the sums from one range of K to the next, as [panel][row][column].
  float* totals = nullptr;
};

// The limits that a node's plan sets. docs/workspace.md derives the sizes.
struct GemmLimits {
  size_t rows, worker_bytes;
};

// The sizes of all the products in one run of a node.
struct GemmShape {
  bool IsParallel() const { return rows * weights >= kMinParallelWork; }

  size_t rows;
  size_t row_bytes;  // The memory that each row of a block needs.
  size_t weights, weight_bytes;
  size_t K;  // The largest K among the matrices.
};

// A block of rows that goes through all the steps of a node. Either all threads share each step, or
// the whole block is one task.
class RowBlock {
 public:
  size_t first_row() const { return first_row_; }

  // Takes `row_bytes` for each row from the block's memory.
  float* Take(size_t row_bytes);
  Rows TakeRows(size_t K) { return {encoding_, Take(encoding_.RowBytes(K)), rows_}; }

  // Calls body(begin, end) on ranges that cover its rows, each of which costs `row_elements`.
  template <class Body>
  void ForEachRows(size_t row_elements, Body body) const {
    ForEachRange(context_, rows_, workers_ ? Grain(rows_, row_elements, 1) : rows_, body);
  }

  // Returns the block's rows of a source, for products with this many columns in all. They are read
  // in place if possible, and otherwise encoded into the block's memory.
  Rows Read(const Source& source, size_t columns);
  // Finishes encoding rows whose first K values an epilogue has written.
  void Complete(const Rows& rows, size_t K, const float* shares) const;
  void Multiply(const Rows& rows, size_t K, const Job* jobs, size_t count) const;

 private:
  friend class GemmDriver;
  friend class GroupedGemm;
  struct TaskSplit;
  struct Task;

  RowBlock(Context& context, const RowEncoding& encoding)
      : context_(context), encoding_(encoding) {}
  TaskSplit Divide(size_t matrices, size_t panels, size_t K) const;
  void FitToScratch(size_t matrices, size_t wanted_panels, size_t K, TaskSplit& split) const;
  void RunTask(const TaskSplit& split, const Rows& rows, size_t K, const Job* jobs, size_t count,
               size_t index) const;
  void Stream(const Task& task, const Job& job) const;
  void MultiplyByKBlocks(const Task& task, const Job& job, float* scratch) const;
  void MultiplyPanel(const Task& task, const Job& job, size_t matrix, size_t panel, size_t k,
                     size_t k_count, float* sums, float* decoded, uintptr_t next_read) const;

  Context& context_;
  const RowEncoding& encoding_;
  size_t first_row_ = 0, rows_ = 0;
  bool single_row_ = false;
  size_t peers_ = 1;  // About how many blocks of this size share each parallel step.
  Scratch* memory_ = nullptr;
  size_t taken_bytes_ = 0;
  size_t scratch_bytes_ = 0;
  WorkerScratch* workers_ = nullptr;  // Null if the whole block is one task.
  float* own_scratch_ = nullptr;      // The scratch of a block that is one task.
};

class GemmDriver {
 public:
  GemmDriver(Context& context, const RowEncoding& encoding, const GemmLimits& limits,
             const GemmShape& gemm_shape)
      : context_(context), encoding_(encoding), limits_(limits), shape_(gemm_shape) {}

  // Calls `body` on blocks that cover the rows, perhaps on several at once.
  void ForEachBlock(const std::function<void(RowBlock&)>& body) const;

 private:
  size_t RowsOfATask() const;
  RowBlock BlockOf(size_t first_row, size_t max_rows, Scratch& memory) const;

  Context& context_;
  const RowEncoding& encoding_;
  GemmLimits limits_;
  GemmShape shape_;
};

// A product with rows and weights of its own, in the encoding of its matrices.
struct GroupJob {
  const Rows* rows;
  size_t row_count;
  bool single_row;  // as in Product
  Job job;
};

// Runs many such products as one parallel step.
class GroupedGemm {
 public:
  // No product has more rows or a larger K than these.
  GroupedGemm(Context& context, size_t worker_bytes, size_t max_rows, size_t max_K);
  void Multiply(const std::vector<GroupJob>& groups);

 private:
  Context& context_;
  size_t scratch_bytes_;
  WorkerScratch workers_;
};

// The minimum scratch that one worker needs for a block of this many rows.
constexpr size_t MinWorkerBytes(size_t rows) { return kMaxJobMatrices * rows * kPanelRowBytes; }

}  // namespace glufuse
