// What becomes of a panel's sums: scale, bias, activation, gate, residual and store.
#pragma once

#include "gemm/matrix.h"
#include "gemm/rows.h"

namespace glufuse {

// One panel's columns, in some rows of a block.
struct Patch {
  size_t panel, row, rows;
};

class Epilogue {
 public:
  // Starts to fetch what Finish will touch. Another core often holds those lines, and stores would
  // wait for them one after another.
  virtual void Claim(const Patch& patch) const = 0;
  // `sums` has kPanelColumns for each row, and may be overwritten. So has `values`,
  // for a job's second matrix.
  virtual void Finish(const Patch& patch, float* sums, const float* values) const = 0;
  // Finish, in terms that a microkernel can do itself. Sets nothing if there are none.
  virtual void Direct(const Patch&, Destination&) const {}

 protected:
  ~Epilogue() = default;
};

// Rows of `matrix.width` elements, from a block's first on.
struct Output {
  Type type;
  void* data;
  const float* residual;  // or null

  Output From(size_t element) const {
    return {type, Offset(data, element * SizeOf(type)), residual ? residual + element : nullptr};
  }
};

// output = activation(scale * sums + bias) + residual
class ToOutput final : public Epilogue {
 public:
  ToOutput() = default;
  ToOutput(const Matrix& matrix, const Activation& activation, Output output)
      : matrix_(&matrix), activation_(activation), output_(output) {}
  void Claim(const Patch& patch) const override;
  void Finish(const Patch& patch, float* sums, const float* values) const override;
  void Direct(const Patch& patch, Destination& to) const override;

 private:
  Output At(const Patch& patch) const {
    return output_.From(patch.row * matrix_->width + patch.panel * kPanelColumns);
  }

  const Matrix* matrix_;
  Activation activation_;
  Output output_;
};

// The activation of a gate, times a value if there is one, as the rows of the next product.
class ToRows final : public Epilogue {
 public:
  // Column `first_column` lands at depth 0.
  ToRows(const Matrix& gate, const Matrix* value, const Activation& activation, const Rows& rows,
         size_t first_column)
      : gate_(gate),
        value_(value),
        activation_(activation),
        rows_(rows),
        first_column_(first_column) {}
  void Claim(const Patch& patch) const override;
  void Finish(const Patch& patch, float* sums, const float* values) const override;

 private:
  size_t DepthOf(const Patch& patch) const { return patch.panel * kPanelColumns - first_column_; }

  const Matrix& gate_;
  const Matrix* value_;
  const Activation& activation_;
  const Rows& rows_;
  size_t first_column_;
};

}  // namespace glufuse
