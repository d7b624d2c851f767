// What Linear and the MLPs share: matrices of one format, their input, and a residual.
#pragma once

#include "gemm/driver.h"
#include "gemm/weight_shares.h"
#include "projection/output.h"
#include "projection/weights.h"

namespace glufuse {

// No node has more matrices than this.
constexpr size_t kMaxProjections = 3;
constexpr int64_t kMaxRowBlock = int64_t{1} << 16;

// A node's inputs are x, the normalization's weights, a residual if the node has only one output,
// and then the parts and the bias of each matrix. LastInputs in kernel.cc has those that may
// follow. These three functions describe such a node.
Schema ProjectionSchema();
Signature ProjectionTypes(const Attributes& attributes, size_t matrices, size_t outputs);
// Returns the shape of the output that comes from matrix `number`.
std::optional<SymbolicShape> ProjectedShape(const ShapeContext& node, int64_t number,
                                            bool takes_residual);

// The indices of a normalization's inputs. Only a layer normalization has a bias.
struct NormSpec {
  size_t weights;
  std::optional<size_t> bias;
  float epsilon;
};

// What a node's attributes say about its projections.
struct ProjectionSpec {
  // Reads everything but the activation.
  static ProjectionSpec Read(const Attributes& attributes, size_t matrices, size_t outputs);

  std::vector<MatrixSpec> matrices;
  Activation activation = {};
  std::optional<NormSpec> input_norm = {}, output_norm = {};
  std::optional<size_t> kept = {};  // The index of the mask of the rows to compute.
  bool adds_residual = false;
};

class StoredNormalization {
 public:
  StoredNormalization(const Attributes& attributes, const NormSpec& spec, size_t size);
  Normalization Read(Context& context) const;

 private:
  StoredInput weights_;
  std::optional<StoredInput> bias_;
  float epsilon_;
};

class ProjectionKernel : public Kernel {
 protected:
  ProjectionKernel(const ProjectionSpec& spec, const Attributes& attributes,
                   const InstructionSet& set);

  // Reads and checks the node's limits, for blocks of `rows` rows that each take `row_bytes` of the
  // shared workspace.
  void ReadLimits(const Attributes& attributes, size_t rows, size_t row_bytes);
  Tensor ReadInput(Context& context) const;
  KeptRows ReadKept(Context& context, const Tensor& x) const;
  ProjectionOutput MakeOutput(Context& context, size_t index, const Tensor& x, size_t N) const;
  const FloatKernels& kernels() const { return *rows_.encoding.floats; }
  // Reads the matrices, and runs `body` on blocks of x's kept rows. The first `readers` matrices
  // multiply those rows.
  void ForEachBlock(Context& context, const Tensor& x, const KeptRows& kept,
                    Matrix (&matrices)[kMaxProjections], size_t readers,
                    const std::function<void(RowBlock&, const Source&)>& body) const;

  Plan plan_;
  RowChoice rows_;
  Activation activation_;
  std::vector<StoredMatrix> matrices_;

 private:
  // Switches the matrices to rows of digits, if those suit them all.
  void TryDigits(Matrix* matrices, size_t readers) const;

  bool adds_residual_;
  std::optional<size_t> kept_input_;
  std::optional<StoredNormalization> input_norm_, output_norm_;
  // A run with at most this many rows encodes them as digits. Those take the room of float32 rows.
  size_t max_digit_rows_ = SIZE_MAX;
  RowEncoding digit_rows_;
  WeightShares input_shares_, hidden_shares_;
  GemmLimits limits_ = {};
  size_t row_bytes_ = 0;
};

}  // namespace glufuse
