#include "host/aliasing.h"

#include <cstring>
#include <list>

#include "host/workers.h"

namespace glufuse {
namespace {

// The memory of an input or an output.
struct Buffer {
  bool Overlaps(const Buffer& other) const {
    return bytes && other.bytes && address < other.address + other.bytes &&
           other.address < address + bytes;
  }

  bool is_output;
  size_t index;
  uintptr_t address;
  size_t bytes;
};

// Of two buffers that overlap, the one that the kernel asks for later is replaced by a temporary.
class UnaliasedContext final : public Context {
 public:
  UnaliasedContext(const OpDefinition& op, const Signature& types, Context& host)
      : op_(op), types_(types), host_(host) {}

  Tensor Input(size_t index) override {
    Tensor tensor = host_.Input(index);
    const size_t bytes = ElementCount(tensor.shape) * SizeOf(tensor.type);
    if (!TryUse({false, index, reinterpret_cast<uintptr_t>(tensor.data), bytes})) {
      tensor.data = std::memcpy(Temporary(bytes), tensor.data, bytes);
    }
    return tensor;
  }

  void* Output(const Shape& shape, size_t index) override {
    void* data = host_.Output(shape, index);
    const size_t bytes = ElementCount(shape) * SizeOf(types_.outputs[index]);
    if (TryUse({true, index, reinterpret_cast<uintptr_t>(data), bytes})) return data;
    pending_.push_back({Temporary(bytes), data, bytes});
    return pending_.back().from;
  }

  void CopyResults() const {
    for (const Copy& copy : pending_) std::memcpy(copy.to, copy.from, copy.bytes);
  }

  // No output can be bound to a constant.
  const void* ConstantData(size_t index) override { return host_.ConstantData(index); }
  void* Allocate(size_t bytes) override { return host_.Allocate(bytes); }
  void Free(void* block) noexcept override { host_.Free(block); }
  void ParallelFor(size_t tasks, const std::function<void(size_t)>& task) override {
    host_.ParallelFor(tasks, task);
  }
  Conventions conventions() const override { return host_.conventions(); }
  size_t SpareStackBytes() const override { return host_.SpareStackBytes(); }

 private:
  struct Copy {
    void *from, *to;
    size_t bytes;
  };

  // Records the buffer and returns true if the kernel may use it directly.
  bool TryUse(const Buffer& buffer) {
    for (const Buffer& earlier : buffers_) {
      if (earlier.is_output == buffer.is_output || !earlier.Overlaps(buffer)) continue;
      if (!(buffer.is_output ? IsInPlace(earlier, buffer) : IsInPlace(buffer, earlier))) {
        return false;
      }
    }
    buffers_.push_back(buffer);
    return true;
  }

  bool IsInPlace(const Buffer& input, const Buffer& output) const {
    if (input.address != output.address || input.bytes != output.bytes) return false;
    return op_.AllowsInPlace(input.index, output.index);
  }

  void* Temporary(size_t bytes) { return temporaries_.emplace_back(host_, bytes).floats(); }

  const OpDefinition& op_;
  const Signature& types_;
  Context& host_;
  SmallVector<Buffer, 6> buffers_;
  std::vector<Copy> pending_;
  std::list<Scratch> temporaries_;
};

}  // namespace

void RunWithoutAliasing(const OpDefinition& op, const Signature& types, const Kernel& kernel,
                        Context& context) {
  UnaliasedContext unaliased(op, types, context);
  kernel.Run(unaliased);
  unaliased.CopyResults();
}

}  // namespace glufuse
