// Hosts the ops without ONNX Runtime, so that tests can run them on every instruction set, under
// emulation and sanitizers, and count their allocations. tests/support/driver.py is the client.
//
// It first prints the instruction sets that run here. Then, for each request
//   <op> <instruction set> <threads> <records>
//   int <name> <value> | tensor <name> <type> <count> <values> | input <type> <rank>
//   <sizes>\n<data>
// it answers "error <message>", or
//   ok <type> <peak scratch> <largest block> <parallel steps> <rank> <sizes>\n<data>
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>
#include <mutex>

#include "ops/op.h"

namespace glufuse {
namespace {

// Blocks are exactly as large as asked, for AddressSanitizer, and start out as NaNs.
using Block = std::vector<char>;
constexpr char kPoison = '\xff';

class Request : public Attributes, public Context {
 public:
  bool Read(std::istream& in) {
    size_t records = 0;
    if (!(in >> op_ >> set_ >> threads_ >> records)) return false;
    while (records--) {
      std::string kind, name, text;
      int type = 0;
      size_t count = 0;
      in >> kind;
      if (kind == "int") {
        in >> name;
        in >> ints_[name];
      } else if (kind == "tensor") {
        in >> name >> type >> count;
        tensors_[name].first = Type(type);
        while (count-- && in >> text) tensors_[name].second.push_back(std::stod(text));
      } else {
        in >> type >> count;
        Shape shape(count);
        for (int64_t& size : shape) in >> size;
        Block& data = data_.emplace_back(ElementCount(shape) * SizeOf(Type(type)));
        in.ignore().read(data.data(), std::streamsize(data.size()));
        inputs_.push_back({Type(type), shape, data.data()});
      }
    }
    return true;
  }

  void Answer(std::ostream& out) {
    try {
      const OpDefinition& op = FindOp();
      output_type_ = op.output;
      setenv("GLUFUSE_ISA", set_.c_str(), 1);
      op.create(*this, ChooseInstructionSet())->Run(*this);
      if (!scratch_.empty()) Fail("scratch was not freed");
      out << "ok " << int(op.output) << ' ' << peak_ << ' ' << largest_ << ' ' << parallel_steps_
          << ' ' << shape_.size();
      for (const int64_t size : shape_) out << ' ' << size;
      out.put('\n').write(output_.data(), std::streamsize(output_.size()));
    } catch (const std::exception& error) {
      out << "error " << error.what() << '\n';
    }
    out.flush();
  }

  std::optional<int64_t> FindInt(const char* name) const override {
    const auto found = ints_.find(name);
    return found == ints_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<std::vector<double>> FindTensor(const char* name, Type type) const override {
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || found->second.first != type) return {};
    return found->second.second;
  }

  Tensor Input(size_t index) override { return inputs_.at(index); }

  void* Output(const Shape& shape) override {
    shape_ = shape;
    output_ = Block(ElementCount(shape) * SizeOf(output_type_), kPoison);
    return output_.data();
  }

  void* Allocate(size_t bytes) override {
    Block block(bytes, kPoison);
    void* address = block.data();
    const std::lock_guard lock(mutex_);
    scratch_[address] = std::move(block);
    held_ += bytes;
    peak_ = std::max(peak_, held_);
    largest_ = std::max(largest_, bytes);
    return address;
  }

  void Free(void* block) noexcept override {
    const std::lock_guard lock(mutex_);
    held_ -= scratch_.extract(block).mapped().size();
  }

  // Tasks start from the last, so that none can rely on running after another.
  void ParallelFor(size_t tasks, const std::function<void(size_t)>& task) override {
    ++parallel_steps_;
    std::atomic<size_t> claimed{0};
    const auto work = [&] {
      for (size_t n; (n = claimed++) < tasks;) task(tasks - 1 - n);
    };
    std::vector<std::future<void>> others;
    while (others.size() + 1 < threads_) others.push_back(std::async(std::launch::async, work));
    work();
    for (std::future<void>& other : others) other.get();
  }

  bool SaturatesInt32Sums() const override { return FindInt("host_saturates") == 1; }

 private:
  const OpDefinition& FindOp() const {
    std::vector<Type> types;
    for (const Tensor& input : inputs_) types.push_back(input.type);
    for (const OpDefinition& op : AllOps()) {
      if (op.name == op_ && op.inputs == types) return op;
    }
    Fail("no kernel for " + op_ + " with these types");
  }

  std::string op_, set_;
  size_t threads_ = 1;
  std::map<std::string, int64_t> ints_;
  std::map<std::string, std::pair<Type, std::vector<double>>> tensors_;
  std::vector<Block> data_;
  std::vector<Tensor> inputs_;
  Type output_type_ = Type::kUndefined;
  Shape shape_;
  Block output_;
  std::mutex mutex_;
  std::map<void*, Block> scratch_;
  size_t held_ = 0, peak_ = 0, largest_ = 0, parallel_steps_ = 0;
};

}  // namespace
}  // namespace glufuse

int main() {
  std::ios::sync_with_stdio(false);
  for (const auto& set : glufuse::AvailableInstructionSets()) std::cout << set.name << ' ';
  std::cout << std::endl;
  while (true) {
    glufuse::Request request;
    if (!request.Read(std::cin)) return 0;
    request.Answer(std::cout);
  }
}
