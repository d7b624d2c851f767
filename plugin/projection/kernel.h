// What Linear and the MLPs share: matrices of one format, their input, and a residual.
#pragma once

#include "gemm/driver.h"
#include "gemm/weight_shares.h"
#include "projection/weights.h"

namespace glufuse {

// No node has more matrices than this.
constexpr size_t kMaxProjections = 3;
constexpr int64_t kMaxRowBlock = int64_t{1} << 16;

// A node's inputs are x, the normalization's weights, a residual if the node has only one output,
// and then the parts and the bias of each matrix. These three functions describe such a node.
Schema ProjectionSchema();
Signature ProjectionTypes(const Attributes& attributes, size_t matrices, size_t outputs);
// Returns the shape of the output that comes from matrix `number`.
std::optional<SymbolicShape> ProjectedShape(const ShapeContext& node, int64_t number,
                                            bool takes_residual);

// What a node's attributes say about its projections.
struct ProjectionSpec {
  // Reads everything but the activation.
  static ProjectionSpec Read(const Attributes& attributes, size_t matrices, size_t outputs);

  std::vector<MatrixSpec> matrices;
  Activation activation = {};
  std::optional<float> epsilon = {};  // It is set if the input is normalized.
  bool adds_residual = false;
};

// One output of a node. A residual of the same shape is added in the epilogue, and one that
// broadcasts is added afterwards.
class ProjectionOutput {
 public:
  ProjectionOutput() = default;
  ProjectionOutput(Context& context, size_t index, const Tensor& x, size_t N, bool adds_residual);

  // An empty output needs no computing.
  bool is_empty() const { return count_ == 0; }
  Output From(size_t row) const { return output_.From(row * size_t(shape_.back())); }
  void AddBroadcastResidual(Context& context) const;

 private:
  Shape shape_;       // The shape of the product, before any broadcast.
  size_t count_ = 0;  // The number of elements in the output.
  Output output_;
  std::optional<Tensor> broadcast_;
};

class ProjectionKernel : public Kernel {
 protected:
  ProjectionKernel(const ProjectionSpec& spec, const Attributes& attributes,
                   const InstructionSet& set);

  // Reads and checks the node's limits, for blocks of `rows` rows that each take `row_bytes` of the
  // shared workspace.
  void ReadLimits(const Attributes& attributes, size_t rows, size_t row_bytes);
  Tensor ReadInput(Context& context) const;
  // Reads the matrices, and runs `body` on blocks of x's rows. The first `readers` matrices
  // multiply those rows.
  void ForEachBlock(Context& context, const Tensor& x, Matrix (&matrices)[kMaxProjections],
                    size_t readers,
                    const std::function<void(RowBlock&, const Source&)>& body) const;

  Plan plan_;
  RowChoice rows_;
  Activation activation_;
  bool adds_residual_;
  std::vector<StoredMatrix> matrices_;

 private:
  // Switches the matrices to rows of digits, if those suit them all.
  void TryDigits(Matrix* matrices, size_t readers) const;

  std::optional<StoredInput> normalization_weights_;
  float epsilon_;
  // A run with at most this many rows encodes them as digits. Those take the room of float32 rows.
  size_t max_digit_rows_ = SIZE_MAX;
  RowEncoding digit_rows_;
  WeightShares input_shares_, hidden_shares_;
  GemmLimits limits_ = {};
  size_t row_bytes_ = 0;
};

}  // namespace glufuse
