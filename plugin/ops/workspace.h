// A node's plan, and the scratch and threads that it leads to.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "ops/op.h"

namespace glufuse {

// No plan goes beyond these, and sizes within them cannot overflow when multiplied.
constexpr int64_t kMaxTile = int64_t{1} << 24;
constexpr int64_t kMaxWorkspace = int64_t{1} << 30;

struct Plan {
  explicit Plan(const Attributes& attributes) : tile(size_t(attributes.Int("tile", 1, kMaxTile))) {
    const int64_t least = attributes.Int("workspace_min", 0, kMaxWorkspace);
    const int64_t most = attributes.FindInt("workspace_max").value_or(kMaxWorkspace);
    workspace_bytes =
        size_t(attributes.Int("workspace_bytes", least, std::min(most, kMaxWorkspace)));
  }

  void RequireWorkspace(size_t bytes) const {
    if (bytes <= workspace_bytes) return;
    Fail("a tile of " + std::to_string(tile) + " needs " + std::to_string(bytes) +
         " bytes, but workspace_bytes is " + std::to_string(workspace_bytes));
  }

  size_t tile;
  size_t workspace_bytes;
};

class Scratch {
 public:
  Scratch(Context& context, size_t bytes)
      : context_(context), block_(bytes ? context.Allocate(bytes) : nullptr) {}
  ~Scratch() {
    if (block_) context_.Free(block_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* floats() const { return static_cast<float*>(block_); }

 private:
  Context& context_;
  void* block_;
};

// One block for each thread that asks. A thread keeps its own from task to task: one that passed
// between cores would have to be fetched from the other's cache.
class WorkerScratch {
 public:
  WorkerScratch(Context& context, size_t bytes) : context_(context), bytes_(bytes) {}

  float* Mine() {
    if (bytes_ == 0) return nullptr;
    const std::lock_guard lock(mutex_);
    return blocks_.try_emplace(std::this_thread::get_id(), context_, bytes_).first->second.floats();
  }

 private:
  Context& context_;
  size_t bytes_;
  std::mutex mutex_;
  std::map<std::thread::id, Scratch> blocks_;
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

// Less work than this, in elements, is done before a second thread would have started on it.
constexpr size_t kElementsPerTask = 16384;
// That is for an activation's elements, each of which costs about this many vector additions.
constexpr size_t kAdditionsPerElement = 8;
// Enough to balance many threads; more would only cost dispatch.
constexpr size_t kMostTasks = 256;

// How many items of `item_elements` elements each make a task: whole tiles, in equal shares.
inline size_t Grain(size_t items, size_t item_elements, size_t tile) {
  const size_t tasks = std::clamp<size_t>(items * item_elements / kElementsPerTask, 1, kMostTasks);
  return RoundUp(CeilDiv(items, tasks), tile);
}

}  // namespace glufuse
