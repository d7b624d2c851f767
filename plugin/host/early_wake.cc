#include "host/early_wake.h"

#include <utility>

namespace glufuse {
namespace {

// The flags lie here because a thread may still point to one after its session has closed. Nodes
// that come to share a flag only guess worse.
std::atomic<bool> flags[1024];
std::atomic<size_t> flags_taken;

// The nodes that this thread has started since EarlyWake::Begin, while none has used threads.
struct SerialNodes {
  std::atomic<bool>* flag;
  size_t count;
};
thread_local SerialNodes serial_nodes;

}  // namespace

EarlyWake::EarlyWake() : pays_(flags[flags_taken++ % std::size(flags)]) { pays_ = false; }

void EarlyWake::Begin(Context& context) const {
  if (pays_) {
    End();  // An earlier watch must not count this step.
    pays_ = false;
    context.ParallelFor(2, [](size_t) {});
  }
  serial_nodes = {&pays_, 0};
}

void EarlyWake::End() { serial_nodes = {}; }

void EarlyWake::NoteNode() { ++serial_nodes.count; }

void EarlyWake::NoteParallelStep() {
  const auto [flag, count] = std::exchange(serial_nodes, {});
  if (flag && count > 1) *flag = true;
}

}  // namespace glufuse
