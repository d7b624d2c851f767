// The inputs of a node that hold its weights, and the names and types that they lead to.
#pragma once

#include "gemm/matrix.h"
#include "host/op.h"

namespace glufuse {

constexpr int64_t kMaxMatrixSize = int64_t{1} << 24;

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

// A matrix as a node holds it: the parts of its format, and then its bias.
class StoredMatrix {
 public:
  struct Description {
    std::string name;
    size_t number, first_input;
    Type type;  // of its float part
    size_t K, N;
    float scale = 1;
    Shape bias_shape = {};  // empty, if it has no bias
    // The tensors may hold the panels of several matrices in turn, along a second axis.
    size_t position = 0, neighbours = 1;
  };

  // The `number`th matrix of a node, from the attributes that end in that number.
  static Description Describe(const Attributes& attributes, size_t number, size_t first_input,
                              Type type);
  // The same, with its scale and bias.
  static Description DescribeProjection(const Attributes& attributes, size_t number,
                                        size_t first_input, Type type);

  StoredMatrix(const Attributes& attributes, const RowEncoding& encoding, const Format& named,
               const Description& description);

  size_t K() const { return matrix_.K; }
  size_t N() const { return matrix_.N; }
  Matrix Read(Context& context) const;

 private:
  Matrix matrix_;
  size_t position_, neighbours_;
  std::vector<StoredInput> parts_;
  std::optional<StoredInput> bias_;
};

// The first format with an op's suffix, and the float type of each of a node's matrices.
struct Storage {
  // ONNX Runtime widens a node's float16 inputs, weights included, if its name has a kernel for
  // the widened types. So a node that has any gets a name of its own.
  std::string Suffix() const;
  // `first`, and then the inputs of the matrices.
  std::vector<Type> Inputs(std::vector<Type> first, bool with_biases = true) const;
  size_t InputsOfAMatrix() const { return format->parts.size() + 1; }

  const Format* format;
  std::vector<Type> types;
};

std::vector<Storage> AllStorages(size_t matrices,
                                 const std::vector<Format>& formats = AllFormats());

}  // namespace glufuse
