#include "host/host.h"

#ifdef __linux__
#include <pthread.h>
#endif

namespace glufuse {
namespace {

// Returns 0 if the size is unknown.
size_t StackBytes() {
  size_t bytes = 0;
#ifdef __linux__
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
  }
#endif
  return bytes;
}

}  // namespace

bool FitsThisStack(size_t bytes) {
  // The kernels' own frames need the rest, and all of a small stack.
  constexpr size_t kMinStackBytes = 1 << 20, kShares = 4;
  static thread_local const size_t stack = StackBytes();
  return stack >= kMinStackBytes && bytes <= stack / kShares;
}

}  // namespace glufuse
