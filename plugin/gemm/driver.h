// The blocking of a matrix product, and its tasks over rows and columns, for every weight format
// and instruction set. No sum is split between tasks, so the result never depends on the blocking.
#pragma once

#include "gemm/epilogues.h"
#include "host/workers.h"

namespace glufuse {

constexpr size_t kPanelRowBytes = kPanelColumns * sizeof(float);
// A job's matrices: a gate and a value.
constexpr size_t kMostMatrices = 2;

// Some panels of one or two matrices, times the rows of a block.
struct Job {
  const Matrix* matrices;
  size_t count;
  size_t first_panel, panels;
  const Epilogue* epilogue;  // null while the sums are not complete
  size_t first_depth = 0;
  float* totals = nullptr;  // [panel][row][column]: carries the sums from one depth to the next
};

// What a node allows. docs/workspace.md derives the sizes.
struct Limits {
  size_t rows, worker_bytes;
};

// What a run of a node takes.
struct Demand {
  size_t rows;
  size_t row_bytes;  // of a block's memory
  size_t weights, weight_bytes;
  size_t depth;  // of its deepest matrix
};

// Some rows on their way through a node. Either all threads share its steps, or it is one task.
class Block {
 public:
  size_t first_row() const { return first_row_; }

  // Hands out the block's memory.
  float* Take(size_t row_bytes);
  Rows TakeRows(size_t depth) { return {method_, Take(method_.RowBytes(depth)), rows_}; }

  // Calls body(begin, end) on ranges that cover its rows, each of which costs `row_elements`.
  template <class Body>
  void ForEachRows(size_t row_elements, Body body) const {
    ForEachRange(context_, rows_, workers_ ? Grain(rows_, row_elements, 1) : rows_, body);
  }

  // The block's share of a source, for products with this many columns: in place, or else laid out
  // in the block's memory.
  Rows Read(const Source& source, size_t columns);
  // Readies rows that an epilogue has filled to this depth.
  void Complete(const Rows& rows, size_t depth) const;
  void Multiply(const Rows& rows, size_t depth, const Job* jobs, size_t count) const;

 private:
  friend class Driver;
  struct Division;
  struct Task;

  Block(Context& context, const Method& method) : context_(context), method_(method) {}
  Division Divide(size_t matrices, size_t panels, size_t depth) const;
  void FitToScratch(size_t matrices, size_t wanted_panels, size_t depth, Division& division) const;
  void Stream(const Task& task, const Job& job) const;
  void MultiplyBySlabs(const Task& task, const Job& job, float* scratch) const;
  void MultiplyPanel(const Task& task, const Job& job, size_t matrix, size_t panel, size_t k,
                     size_t depth, float* sums, float* decoded, uintptr_t next_read) const;

  Context& context_;
  const Method& method_;
  size_t first_row_ = 0, rows_ = 0;
  bool lone_row_ = false;
  Scratch* memory_ = nullptr;
  size_t taken_bytes_ = 0;
  size_t scratch_bytes_ = 0;
  WorkerScratch* workers_ = nullptr;  // null if the block is one task,
  float* own_scratch_ = nullptr;      // which has this instead
};

class Driver {
 public:
  Driver(Context& context, const Method& method, const Limits& limits, const Demand& demand)
      : context_(context), method_(method), limits_(limits), demand_(demand) {}

  // Calls `body` on blocks that cover the rows, perhaps on several at once.
  void ForEachBlock(const std::function<void(Block&)>& body) const;

 private:
  size_t RowsOfATask() const;
  size_t ScratchBytes(size_t rows) const;
  size_t AllowedScratchBytes(size_t rows) const;
  Block BlockOf(size_t first_row, size_t most_rows, Scratch& memory) const;

  Context& context_;
  const Method& method_;
  Limits limits_;
  Demand demand_;
};

// The least that one worker needs for a block of these rows.
constexpr size_t LeastWorkerBytes(size_t rows) { return kMostMatrices * rows * kPanelRowBytes; }

}  // namespace glufuse
