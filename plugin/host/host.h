// What the ops need from the runtime that hosts them. They report every problem by throwing.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "host/small_vector.h"
#include "kernels/kernels.h"

namespace glufuse {

using Shape = SmallVector<int64_t, 6>;

struct Tensor {
  Type type;
  Shape shape;
  const void* data;
};

// What a kernel can learn about its node while it is created.
class Attributes {
 public:
  virtual ~Attributes() = default;
  virtual std::optional<int64_t> FindInt(const std::string& name) const = 0;
  virtual std::optional<float> FindFloat(const std::string& name) const = 0;
  virtual std::optional<std::string> FindString(const std::string& name) const = 0;
  // Reads a list of at most eight integers.
  virtual std::optional<Shape> FindInts(const std::string& name) const = 0;
  // Reads a tensor attribute, if it has this type and at most eight elements.
  virtual std::optional<std::vector<double>> FindTensor(const std::string& name,
                                                        Type type) const = 0;
  virtual const std::vector<Type>& InputTypes() const = 0;
  // Returns an input if it is a constant that no run can override.
  virtual std::optional<Tensor> ConstantInput(size_t index) const = 0;
  // Returns a configuration entry of the session, if it is set and the runtime can tell us.
  virtual std::optional<std::string> SessionOption(const char* name) const = 0;

  // The functions below fail with the attribute's name if it is missing or not as required.
  virtual int64_t Int(const std::string& name, int64_t min, int64_t max) const;
  // Reads an integer that is 0 or 1, and counts as 0 if it is absent.
  bool Flag(const std::string& name) const { return FindInt(name) && Int(name, 0, 1); }
  float Finite(const std::string& name) const;
  // Returns the index of a string attribute's value among `choices`.
  size_t OneOf(const std::string& name, const std::vector<std::string>& choices) const;
  // Reads a float32 or int64 tensor of `count` elements.
  std::vector<double> Values(const std::string& name, Type type, size_t count) const;
  // Reads an int64 scalar tensor that must be from 0 to `max`.
  int64_t Choice(const std::string& name, int64_t max) const;
  // Reads a float32 scalar tensor.
  float Scalar(const std::string& name) const { return float(Values(name, Type::kFloat32, 1)[0]); }
};

// The ways in which the runtime's own ops differ between its versions. Our kernels follow the
// version that hosts them.
struct Conventions {
  // ReduceSum clamps an int32 sum that overflows, instead of letting it wrap around.
  bool saturates_int32_sums;
  // GroupQueryAttention sees a query's own key besides those of its local window.
  bool windows_exclude_the_query;
  // A pool gives one partial window on an image that is a little shorter than the window.
  bool pools_keep_partial_windows;
  // GroupQueryAttention gives zeros for a row whose scores are all the lowest float.
  bool lowest_scores_give_zeros = false;
};

// Whether this thread's stack is known to have room for a block of scratch. The program that loads
// us chooses its size.
bool FitsThisStack(size_t bytes);

// One run of one node. Allocate and Free may be called from any task.
class Context {
 public:
  virtual ~Context() = default;
  virtual Tensor Input(size_t index) = 0;
  // A cheaper way to read an input that Attributes::ConstantInput has returned.
  virtual const void* ConstantData(size_t index) = 0;
  virtual void* Output(const Shape& shape, size_t index = 0) = 0;
  virtual void* Allocate(size_t bytes) = 0;
  virtual void Free(void* block) noexcept = 0;
  virtual void ParallelFor(size_t tasks, const std::function<void(size_t)>& task) = 0;
  virtual Conventions conventions() const = 0;
  // How much scratch a thread of the pool may take from its own stack, if that has room.
  virtual size_t SpareStackBytes() const { return 0; }

  const std::thread::id caller = std::this_thread::get_id();  // the thread that runs the node
};

size_t ElementCount(const Shape& shape, size_t first_axis = 0, size_t end_axis = SIZE_MAX);
void RequireShape(const Tensor& tensor, const Shape& shape, const char* name);
// Returns the data of a float32 tensor, which must have this shape.
const float* FloatsOfShape(const Tensor& tensor, const Shape& shape, const char* name);
size_t NormalizeAxis(int64_t axis, const Shape& shape);
std::string Describe(const Shape& shape);
std::string Describe(Type type);

[[noreturn]] inline void Fail(const std::string& cause) { throw std::invalid_argument(cause); }

inline size_t SizeOf(Type type) {
  switch (type) {
    case Type::kBool:
    case Type::kUint8:
      return 1;
    case Type::kInt16:
    case Type::kFloat16:
    case Type::kBfloat16:
      return 2;
    case Type::kFloat32:
    case Type::kInt32:
      return 4;
    case Type::kInt64:
      return 8;
    default:
      Fail("unsupported element type " + std::to_string(int(type)));
  }
}

constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t RoundUp(size_t a, size_t step) { return CeilDiv(a, step) * step; }

inline const void* Offset(const void* data, size_t bytes) {
  return static_cast<const char*>(data) + bytes;
}
inline void* Offset(void* data, size_t bytes) { return static_cast<char*>(data) + bytes; }

}  // namespace glufuse
