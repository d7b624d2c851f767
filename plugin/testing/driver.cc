// Hosts the ops without ONNX Runtime, so that tests can run them on every instruction set, under
// emulation and sanitizers, and count their allocations. tests/support/driver.py is the client.
//
// With --describe it prints facts about the library as JSON, and exits.
//
// Otherwise it first prints the instruction sets that run here. Then, for each request
//   <op> <instruction set> <threads> <records>
//   int <name> <value> | real <name> <value> | ints <name> <count> <values> |
//   string <name> <length>\n<bytes> |
//   tensor <name> <type> <count> <values> | input <type> <rank> <sizes>\n<data>
// it answers "error <message>", or
//   ok <peak scratch> <largest block> <outputs> <the tasks of each parallel step>\n
// and for each output
//   <type> <rank> <sizes>\n<data>
// If the request has the integer host_timed_runs, the line that task_timer.h describes follows.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>
#include <mutex>

#include "host/registry.h"
#include "testing/describe.h"
#include "testing/task_timer.h"

namespace glufuse {
namespace {

// Blocks are exactly as large as asked, for AddressSanitizer, and start out as NaNs.
using Block = std::vector<char>;
constexpr char kPoison = '\xff';

template <class Value>
std::optional<Value> Find(const std::map<std::string, Value>& values, const std::string& name) {
  const auto found = values.find(name);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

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
      } else if (kind == "real") {
        in >> name >> text;
        reals_[name] = float(std::stod(text));
      } else if (kind == "string") {
        in >> name >> count;
        strings_[name].resize(count);
        in.ignore().read(strings_[name].data(), std::streamsize(count));
      } else if (kind == "ints") {
        in >> name >> count;
        lists_[name].resize(count);
        for (int64_t& value : lists_[name]) in >> value;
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
        input_types_.push_back(Type(type));
      }
    }
    return true;
  }

  void Answer(std::ostream& out) {
    try {
      const OpDefinition& op = FindOp();
      output_types_ = op.CheckInputs(*this).outputs;
      outputs_.resize(output_types_.size());
      setenv("GLUFUSE_ISA", set_.c_str(), 1);
      const std::unique_ptr<Kernel> kernel = op.create(*this, ChooseInstructionSet());
      kernel->Run(*this);
      if (!scratch_.empty()) Fail("scratch was not freed");
      out << "ok " << peak_ << ' ' << largest_ << ' ' << outputs_.size();
      for (const size_t tasks : steps_) out << ' ' << tasks;
      out.put('\n');
      for (size_t i = 0; i < outputs_.size(); ++i) {
        const auto& [shape, data] = outputs_[i];
        out << int(output_types_[i]) << ' ' << shape.size();
        for (const int64_t size : shape) out << ' ' << size;
        out.put('\n').write(data.data(), std::streamsize(data.size()));
      }
      if (const std::optional<int64_t> runs = FindInt("host_timed_runs")) {
        TaskTimer(*this, op, output_types_).Measure(*kernel, size_t(*runs), out);
      }
    } catch (const std::exception& error) {
      out << "error " << error.what() << '\n';
    }
    out.flush();
  }

  std::optional<int64_t> FindInt(const std::string& name) const override {
    return Find(ints_, name);
  }
  std::optional<float> FindFloat(const std::string& name) const override {
    return Find(reals_, name);
  }
  std::optional<std::string> FindString(const std::string& name) const override {
    return Find(strings_, name);
  }
  std::optional<Shape> FindInts(const std::string& name) const override {
    return Find(lists_, name);
  }

  std::optional<std::vector<double>> FindTensor(const std::string& name, Type type) const override {
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || found->second.first != type) return {};
    return found->second.second;
  }

  const std::vector<Type>& InputTypes() const override { return input_types_; }
  std::optional<Tensor> ConstantInput(size_t) const override { return {}; }
  std::optional<std::string> SessionOption(const char*) const override { return {}; }
  Tensor Input(size_t index) override { return inputs_.at(index); }
  const void* ConstantData(size_t index) override { return inputs_.at(index).data; }

  void* Output(const Shape& shape, size_t index) override {
    outputs_.at(index) = {shape,
                          Block(ElementCount(shape) * SizeOf(output_types_[index]), kPoison)};
    return outputs_[index].second.data();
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
    steps_.push_back(tasks);
    std::atomic<size_t> claimed{0};
    const auto work = [&] {
      for (size_t n; (n = claimed++) < tasks;) task(tasks - 1 - n);
    };
    std::vector<std::future<void>> others;
    while (others.size() + 1 < threads_) others.push_back(std::async(std::launch::async, work));
    work();
    for (std::future<void>& other : others) other.get();
  }

  Conventions conventions() const override { return {FindInt("host_saturates") == 1, false, true}; }
  // Scratch on a stack is not counted, so a test must ask for it.
  size_t SpareStackBytes() const override { return size_t(FindInt("host_stack").value_or(0)); }

 private:
  const OpDefinition& FindOp() const {
    for (const NamedOp& op : Registry::Get().ops()) {
      if (op.name == op_) return *op.definition;
    }
    Fail("there is no op " + op_);
  }

  std::string op_, set_;
  size_t threads_ = 1;
  std::map<std::string, int64_t> ints_;
  std::map<std::string, float> reals_;
  std::map<std::string, std::string> strings_;
  std::map<std::string, Shape> lists_;
  std::map<std::string, std::pair<Type, std::vector<double>>> tensors_;
  std::vector<Block> data_;
  std::vector<Tensor> inputs_;
  std::vector<Type> input_types_, output_types_;
  std::vector<std::pair<Shape, Block>> outputs_;
  std::vector<size_t> steps_;
  std::mutex mutex_;
  std::map<void*, Block> scratch_;
  size_t held_ = 0, peak_ = 0, largest_ = 0;
};

}  // namespace
}  // namespace glufuse

int main(int argc, char** argv) {
  if (argc > 1 && std::string(argv[1]) == "--describe") {
    std::cout << glufuse::DescribeLibrary() << std::endl;
    return 0;
  }
  std::ios::sync_with_stdio(false);
  for (const auto& set : glufuse::AvailableInstructionSets()) std::cout << set.name << ' ';
  std::cout << std::endl;
  while (true) {
    glufuse::Request request;
    if (!request.Read(std::cin)) return 0;
    request.Answer(std::cout);
  }
}
