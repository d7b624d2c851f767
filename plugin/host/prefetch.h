// Prefetches a range of memory from code outside the kernels.
#pragma once

#include "kernels/kernels.h"

namespace glufuse {

template <int CacheLevel, bool ToWrite = false>
void PrefetchBytes(const void* first, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(first) + i, ToWrite, 4 - CacheLevel);
  // Without this, GCC finds that the function has no effect, and drops every call of it.
  asm volatile("");
}

}  // namespace glufuse
