// Epilogues, which turn a panel's sums into results: scale, bias, activation, gating, residual and
// store.
#pragma once

#include "gemm/matrix.h"
#include "gemm/rows.h"
#include "kernels/activations.h"

namespace glufuse {

// The columns of one panel, in some rows of a block.
struct OutputTile {
  size_t panel, row, rows;
};

class Epilogue {
 public:
  // Prefetches the memory that Finish will touch. Another core often holds those cache lines, and
  // the stores would wait for them one after another.
  virtual void Prefetch(const OutputTile& tile) const = 0;
  // `sums` has kPanelColumns values for each row, and may be overwritten. `values` holds the sums
  // of a job's second matrix in the same layout, or is null.
  virtual void Finish(const OutputTile& tile, float* sums, const float* values) const = 0;
  // If a microkernel can do the work of Finish on its own registers, describes that work in the
  // destination. Otherwise leaves the destination empty.
  virtual void DescribeDestination(const OutputTile&, Destination&) const {}

 protected:
  ~Epilogue() = default;
};

// Rows of N elements.
struct Output {
  Type type;
  void* data;
  const float* residual;  // or null

  Output From(size_t element) const {
    return {type, Offset(data, element * SizeOf(type)), residual ? residual + element : nullptr};
  }

  // Where each of the block's rows lies.
  RowIndices rows = {};
};

// output = activation(scale * sums + bias) + residual
class ToOutput final : public Epilogue {
 public:
  ToOutput() = default;
  ToOutput(const Matrix& matrix, const Activation& activation, Output output)
      : matrix_(&matrix), activation_(activation), output_(output) {}
  void Prefetch(const OutputTile& tile) const override;
  void Finish(const OutputTile& tile, float* sums, const float* values) const override;
  void DescribeDestination(const OutputTile& tile, Destination& to) const override;

 private:
  Output At(const OutputTile& tile) const {
    return output_.From(output_.rows[tile.row] * matrix_->N + tile.panel * kPanelColumns);
  }

  // Calls body(run) on each part of the tile whose rows are adjacent in the output.
  template <class Body>
  void ForEachRun(OutputTile tile, Body body) const {
    for (size_t run; tile.rows; tile.row += run, tile.rows -= run) {
      run = output_.rows.RunAt(tile.row, tile.rows);
      body(OutputTile{tile.panel, tile.row, run});
    }
  }

  const Matrix* matrix_;
  Activation activation_;
  Output output_;
};

// Writes activation(gate), times a value if there is one, as the rows of the next product.
class ToRows final : public Epilogue {
 public:
  // Column `first_column` of the result becomes k = 0 of the rows.
  ToRows(const Matrix& gate, const Matrix* value, const Activation& activation, const Rows& rows,
         size_t first_column)
      : gate_(gate),
        value_(value),
        activation_(activation),
        rows_(rows),
        first_column_(first_column) {}
  void Prefetch(const OutputTile& tile) const override;
  void Finish(const OutputTile& tile, float* sums, const float* values) const override;

 private:
  size_t KOf(const OutputTile& tile) const { return tile.panel * kPanelColumns - first_column_; }

  const Matrix& gate_;
  const Matrix* value_;
  const Activation& activation_;
  const Rows& rows_;
  size_t first_column_;
};

}  // namespace glufuse
