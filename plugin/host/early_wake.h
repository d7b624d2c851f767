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

  // Wakes the pool if last time a later node used threads, but the very next one did not. The
  // nodes count up to the next call of Run on this thread.
  void Run(Context& context) const;

  // The host calls these at the start of each node, and of each parallel step.
  static void NoteNode();
  static void NoteParallelStep();

 private:
  std::atomic<bool>& pays_;
};

}  // namespace glufuse
