// The matrices of all experts, in one set of tensors.
#pragma once

#include "gemm/weight_shares.h"
#include "projection/weights.h"

namespace glufuse {

// The panels lie as [expert][panel][matrix]. So an expert's gate and value are read in one stream.
class ExpertStack {
 public:
  // Each expert has `count` matrices of the sizes that the attributes of matrix `number` give.
  ExpertStack(const Attributes& attributes, size_t number, size_t first_input, size_t experts,
              size_t count, const RowEncoding& encoding, const InstructionSet& set);

  size_t K() const { return spec_.K; }
  size_t N() const { return spec_.N; }
  size_t count() const { return count_; }
  size_t max_digit_rows() const { return stored_.max_digit_rows(); }

  // Returns all the panels as one wide matrix.
  Matrix Read(Context& context) const { return stored_.Read(context); }
  // Writes an expert's `count` matrices, given what Read returned.
  void Select(const Matrix& all, size_t expert, Matrix* matrices) const;
  const float* Shares(size_t expert, const Matrix* matrices) const {
    return shares_[expert].Of(matrices, count_);
  }

 private:
  MatrixSpec spec_;
  size_t count_;
  StoredMatrix stored_;
  std::vector<WeightShares> shares_;
};

}  // namespace glufuse
