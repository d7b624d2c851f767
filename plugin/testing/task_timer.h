// Runs a kernel on one thread, and records how long each of its tasks takes.
#pragma once

#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <ostream>

#include "host/op.h"

namespace glufuse {

// It keeps its memory from run to run, as an arena does, so that no page fault is timed. An output
// that may share an input's buffer does so, as genai's KV cache does.
class TaskTimer : public Context {
 public:
  TaskTimer(Context& request, const OpDefinition& op, std::vector<Type> output_types)
      : request_(request), op_(op), output_types_(std::move(output_types)) {}

  // Prints one line: the seconds outside all tasks, and then those of each task of each parallel
  // step. Each figure is the least of all the runs, which leaves out what other programs cost.
  void Measure(const Kernel& kernel, size_t runs, std::ostream& out) {
    std::vector<double> least;
    while (runs--) {
      seconds_.assign(1, 0);
      const double whole = SecondsOf([&] { kernel.Run(*this); });
      seconds_[0] += whole;
      least.resize(seconds_.size(), whole);
      for (size_t i = 0; i < least.size(); ++i) least[i] = std::min(least[i], seconds_[i]);
    }
    for (const double seconds : least) out << seconds << ' ';
    out << '\n';
  }

  void ParallelFor(size_t tasks, const std::function<void(size_t)>& task) override {
    seconds_[0] -= SecondsOf([&] {
      for (size_t index = 0; index < tasks; ++index) {
        seconds_.push_back(SecondsOf([&] { task(index); }));
      }
    });
  }

  void* Output(const Shape& shape, size_t index) override {
    for (const auto& [input, output] : op_.in_place) {
      const Tensor tensor = Input(input);
      if (output == index && tensor.shape == shape) return const_cast<void*>(tensor.data);
    }
    outputs_[index].resize(CeilDiv(ElementCount(shape) * SizeOf(output_types_[index]), kCacheLine));
    return outputs_[index].data();
  }

  void* Allocate(size_t bytes) override {
    const size_t lines = CeilDiv(bytes, kCacheLine);
    auto block = std::find_if(free_.begin(), free_.end(),
                              [&](const Lines& spare) { return spare.size() == lines; });
    if (block == free_.end()) block = free_.emplace(free_.end(), lines);
    used_.splice(used_.end(), free_, block);
    return block->data();
  }

  void Free(void* address) noexcept override {
    const auto is_it = [&](const Lines& block) { return block.data() == address; };
    free_.splice(free_.end(), used_, std::find_if(used_.begin(), used_.end(), is_it));
  }

  Tensor Input(size_t index) override { return request_.Input(index); }
  const void* ConstantData(size_t index) override { return request_.ConstantData(index); }
  Conventions conventions() const override { return request_.conventions(); }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  using Lines = std::vector<Line>;

  template <class Work>
  static double SecondsOf(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  Context& request_;
  const OpDefinition& op_;
  std::vector<Type> output_types_;
  std::map<size_t, Lines> outputs_;
  std::list<Lines> free_, used_;
  std::vector<double> seconds_;
};

}  // namespace glufuse
