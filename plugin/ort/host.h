// ONNX Runtime as the host of our ops.
#pragma once

#include <mutex>

#include "host/op.h"
#include "ort/abi.h"

namespace glufuse::ort {

// One copy of ONNX Runtime. A process can hold several, such as Python's and onnxruntime-genai's.
struct Runtime : Api {
  Runtime(const Slot* table, const char* version);

  // Both functions release the status. Check throws its message if it is an error.
  void Check(Status* status) const;
  bool Succeeded(Status* status) const;

  Type TypeOf(const TensorInfo* info) const;
  Shape ShapeOf(const TensorInfo* info) const;
  void* DataOf(const Value* value) const;
  Tensor Read(const Value* value) const;

  MemoryInfo* cpu_memory = nullptr;
  Conventions conventions;
  std::optional<NewerApi> newer;
};

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

class NodeAttributes : public Attributes {
 public:
  NodeAttributes(const Runtime& runtime, const KernelInfo* info);
  std::optional<int64_t> FindInt(const std::string& name) const override;
  std::optional<float> FindFloat(const std::string& name) const override;
  std::optional<std::string> FindString(const std::string& name) const override;
  std::optional<Shape> FindInts(const std::string& name) const override;
  std::optional<std::vector<double>> FindTensor(const std::string& name, Type type) const override;
  const std::vector<Type>& InputTypes() const override { return types_.inputs; }
  const std::vector<Type>& OutputTypes() const { return types_.outputs; }
  std::optional<Tensor> ConstantInput(size_t index) const override;
  std::optional<std::string> SessionOption(const char* name) const override;

 private:
  const Runtime& runtime_;
  const KernelInfo* info_;
  Signature types_;
};

class RunContext : public Context {
 public:
  RunContext(const Runtime& runtime, KernelContext* context)
      : runtime_(runtime), context_(context), allocator_(nullptr, runtime.ReleaseAllocator) {}
  Tensor Input(size_t index) override;
  const void* ConstantData(size_t index) override;
  void* Output(const Shape& shape, size_t index) override;
  void* Allocate(size_t bytes) override;
  void Free(void* block) noexcept override;
  void ParallelFor(size_t tasks, const std::function<void(size_t)>& task) override;
  Conventions conventions() const override { return runtime_.conventions; }
  // A task that needs more takes so long that an allocation does not matter.
  size_t SpareStackBytes() const override { return 512 << 10; }

 private:
  const Value* InputValue(size_t index) const;

  const Runtime& runtime_;
  KernelContext* context_;
  std::mutex mutex_;
  Owned<Allocator> allocator_;
};

// How often the variadic last entry of these inputs or outputs must occur. A node needs at least
// one input and one output, and the op checks the rest.
inline int MinRepeats(const std::vector<Type>& declared) { return declared.size() == 1 ? 1 : 0; }

// Tells the runtime the shapes of a node's outputs, by the op's rule.
void InferOutputs(const Runtime& runtime, const OpDefinition& op, InferContext* context);

}  // namespace glufuse::ort
