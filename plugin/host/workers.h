// Scratch memory and parallel tasks for one run of a node.
#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <thread>

#include "host/host.h"

namespace glufuse {

// A block of scratch memory that is allocated on first use.
class Scratch {
 public:
  Scratch(Context& context, size_t bytes) : context_(context), bytes_(bytes) {}
  // Wraps memory that someone else owns.
  Scratch(Context& context, float* borrowed) : context_(context), bytes_(0), block_(borrowed) {}
  ~Scratch() {
    if (block_ && bytes_) context_.Free(block_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* floats() {
    if (!block_ && bytes_) block_ = context_.Allocate(bytes_);
    return static_cast<float*>(block_);
  }

 private:
  Context& context_;
  size_t bytes_;
  void* block_ = nullptr;
};

// One block of scratch for each thread that asks. A thread keeps its block from task to task,
// because a block that moved to another core would miss that core's cache.
//
// A thread of the pool takes a small block from its own stack. To allocate one, it would wait for
// the allocator's state to come from another core, which takes as long as a small task.
class WorkerScratch {
 public:
  WorkerScratch(Context& context, size_t bytes)
      : context_(context),
        bytes_(bytes),
        may_use_stack_(bytes && bytes <= context.SpareStackBytes()),
        caller_(context.caller) {}
  ~WorkerScratch() {
    for (Slot& slot : slots_) {
      if (slot.owner.load(std::memory_order_relaxed) == std::thread::id()) break;
      if (slot.block) context_.Free(slot.block);
    }
  }
  WorkerScratch(const WorkerScratch&) = delete;

  // Calls body with this thread's block.
  template <class Body>
  void With(Body body) {
    if (may_use_stack_ && std::this_thread::get_id() != caller_ && FitsThisStack(bytes_))
      return OnStack(body);
    WithLabel([&](float* block, size_t&) { body(block); });
  }

  // Like With, but also passes a label by which a task tells the next one what it left in the
  // block. The label starts as 0. Such a block outlives the task, so it is never on the stack.
  template <class Body>
  void WithLabel(Body body) {
    size_t none = 0;
    if (bytes_ == 0) return body(nullptr, none);
    const std::thread::id self = std::this_thread::get_id();
    for (Slot& slot : slots_) {
      std::thread::id owner = slot.owner.load(std::memory_order_relaxed);
      if (owner == std::thread::id() && slot.owner.compare_exchange_strong(owner, self)) {
        owner = self;
      }
      if (owner != self) continue;
      if (!slot.block) slot.block = context_.Allocate(bytes_);
      return body(static_cast<float*>(slot.block), slot.label);
    }
    body(Scratch(context_, bytes_).floats(), none);
  }

 private:
  // Inlined into a loop, it would keep every block until the loop's function returns.
  template <class Body>
  __attribute__((noinline)) void OnStack(Body& body) const {
    body(static_cast<float*>(__builtin_alloca_with_align(bytes_, CHAR_BIT * kCacheLine)));
  }

  // The runtime does not number its threads, so each takes the first slot that is free.
  struct Slot {
    std::atomic<std::thread::id> owner{std::thread::id()};
    void* block = nullptr;
    size_t label = 0;
  };
  // Threads beyond this many allocate a new block for each task.
  static constexpr size_t kSlots = 64;

  Context& context_;
  size_t bytes_;
  bool may_use_stack_;
  std::thread::id caller_;
  Slot slots_[kSlots];
};

// Calls body(begin, end) on ranges of `grain` items that cover [0, count), in the thread pool if
// there are several.
template <class Body>
void ForEachRange(Context& context, size_t count, size_t grain, Body body) {
  if (count == 0) return;
  if (count <= grain) return body(size_t{0}, count);
  context.ParallelFor(CeilDiv(count, grain), [&](size_t task) {
    body(task * grain, std::min(count, (task + 1) * grain));
  });
}

// The least work, in elements, that is worth a task. Less is finished before a second thread would
// have started on it.
constexpr size_t kElementsPerTask = 16384;
// The unit of work is one element of an activation, which costs about this many vector additions.
constexpr size_t kAdditionsPerElement = 8;
// A product with fewer multiply-adds than this stays on the calling thread.
constexpr size_t kMinParallelWork = 1 << 19;
// This many tasks are enough to balance many threads. More would only add the cost of dispatching
// them.
constexpr size_t kMaxTasks = 256;

// Returns how many items make one task, if each costs `item_elements`. The tasks get equal shares
// of whole tiles.
inline size_t Grain(size_t items, size_t item_elements, size_t tile) {
  const size_t tasks = std::clamp<size_t>(items * item_elements / kElementsPerTask, 1, kMaxTasks);
  return RoundUp(CeilDiv(items, tasks), tile);
}

}  // namespace glufuse
