// What Linear and the MLPs share: matrices of one format, their input, and a residual.
#pragma once

#include "gemm/driver.h"
#include "projection/weights.h"

namespace glufuse {

// No node has more matrices.
constexpr size_t kMaxProjections = 3;

// A node's attributes, in terms that do not depend on its op's name.
struct ProjectionSpec {
  // Of a node whose inputs are x, the normalization's weights, a residual if `takes_residual`,
  // and then its matrices.
  static ProjectionSpec Read(const Attributes& attributes, const Storage& storage,
                             bool takes_residual);

  const Format* format;
  std::vector<StoredMatrix::Description> matrices;
  Activation activation;
  std::optional<float> epsilon = {};  // of the normalization, if there is one
  bool adds_residual = false;
};

// One output. It takes a residual of its own shape in the epilogue, and any other afterwards.
class ProjectionOutput {
 public:
  ProjectionOutput() = default;
  ProjectionOutput(Context& context, size_t index, const Tensor& x, size_t N, bool adds_residual);

  // Whether there is anything to compute.
  bool is_empty() const { return count_ == 0; }
  Output From(size_t row) const { return output_.From(row * size_t(shape_.back())); }
  void AddBroadcastResidual(Context& context) const;

 private:
  Shape shape_;       // of the product
  size_t count_ = 0;  // of the output's elements
  Output output_;
  std::optional<Tensor> broadcast_;
};

class ProjectionKernel : public Kernel {
 protected:
  ProjectionKernel(const ProjectionSpec& projections, const Attributes& attributes,
                   const InstructionSet& set);

  // The node's limits, given what a row takes of the shared workspace.
  void ReadLimits(const Attributes& attributes, size_t rows, size_t row_bytes);
  Tensor ReadInput(Context& context) const;
  Source SourceOf(Context& context, const Tensor& x) const;
  // Reads the matrices, and runs `body` on blocks of x's rows.
  void ForEachBlock(Context& context, const Tensor& x, Matrix (&matrices)[kMaxProjections],
                    const std::function<void(RowBlock&)>& body) const;

  Plan plan_;
  RowEncoding encoding_;
  Activation activation_;
  bool adds_residual_;
  std::vector<StoredMatrix> matrices_;

 private:
  std::optional<StoredInput> normalization_weights_;
  float epsilon_;
  GemmLimits limits_ = {};
  size_t row_bytes_ = 0;
};

constexpr int64_t kMaxRowBlock = int64_t{1} << 16;

}  // namespace glufuse
