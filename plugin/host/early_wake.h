// Wakes the thread pool ahead of the first node that needs it.
#pragma once

#include <atomic>

#include "host/host.h"

namespace glufuse {

// A sleeping thread takes as long to wake as several small nodes take to run, so it should wake
// while they do. But waking it for nothing can double a tiny network's time. A node cannot see the
// nodes after it, so it goes by what they did in its last run.
class EarlyWake {
 public:
  EarlyWake();

  // Starts to watch the fused nodes that this thread runs. It first wakes the pool if one of them
  // used threads last time, but the very next one did not.
  void Begin(Context& context) const;
  // Stops watching, so that the nodes of another run or session do not count.
  static void End();

  // The host calls these at the start of each fused node, and of each parallel step.
  static void NoteNode();
  static void NoteParallelStep();

 private:
  std::atomic<bool>& pays_;
};

}  // namespace glufuse
