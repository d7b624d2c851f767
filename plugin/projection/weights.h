// The inputs of a node that hold its weights, and the attributes that describe them.
#pragma once

#include "gemm/formats.h"
#include "gemm/matrix.h"
#include "host/op.h"

namespace glufuse {

// The limit on K and on N.
constexpr int64_t kMaxMatrixSize = int64_t{1} << 24;
// At this accuracy level of MatMulNBits, rows are quantized to 8 bits.
constexpr int64_t kIntegerAccuracyLevel = 4;

// An input whose shape the attributes fix. A constant one is checked once, and not on each run.
class StoredInput {
 public:
  StoredInput(const Attributes& attributes, size_t index, std::string name, Shape shape);
  const void* Read(Context& context) const;

 private:
  const void* Checked(const Tensor& tensor) const;

  size_t index_;
  std::string name_;
  Shape shape_;
  bool is_checked_ = false;
};

// Where one matrix of a node lies, and what its attributes say.
struct MatrixSpec {
  // Reads the sizes of the node's matrix `number`, from the attributes that end in that number.
  static MatrixSpec Read(const Attributes& attributes, const Format* format, size_t number,
                         size_t first_input);

  std::string name;  // It appears in errors.
  const Format* format;
  size_t number, first_input;
  size_t K, N;
  float scale = 1;
  Shape bias_shape = {};  // It is empty if the matrix has no bias.
  // If it is not empty, the panels lie along these first axes of each tensor instead of along one.
  Shape panel_axes = {};
  // If the tensors hold more than this matrix, this moves its pointers to its own part of them.
  void (*locate)(Matrix&) = nullptr;
};

// A matrix as a node holds it: the parts of its format, and then its bias.
class StoredMatrix {
 public:
  // The encoding must outlive this object.
  StoredMatrix(const Attributes& attributes, const MatrixSpec& spec, const RowEncoding& encoding,
               const InstructionSet& set);

  size_t K() const { return matrix_.K; }
  size_t N() const { return matrix_.N; }
  Matrix Read(Context& context) const;
  size_t max_digit_rows() const { return matrix_.digits.max_rows; }

 private:
  Matrix matrix_;
  void (*locate_)(Matrix&);
  std::vector<StoredInput> parts_;
  std::optional<StoredInput> bias_;
};

// Reads the attribute `format`.
const Format& ReadFormat(const Attributes& attributes);

// Appends to `inputs` the types that the parts of a matrix must have if they come next in the node.
void AppendPartTypes(const Attributes& attributes, const Format& format, std::vector<Type>& inputs);

// Returns these types, the float types, and those of every format's parts, each once.
std::vector<Type> WithWeightTypes(std::vector<Type> types);

struct RowChoice {
  RowEncoding encoding;
  // The session option that keeps the rows in float32, although the node was planned for 8 bits.
  const char* float_option = nullptr;
};

// Chooses how a node with this many matrices of this format encodes its rows.
RowChoice ChooseRows(const Attributes& attributes, const Format& format, size_t matrices,
                     const InstructionSet& set);

}  // namespace glufuse
