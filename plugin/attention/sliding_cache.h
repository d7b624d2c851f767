// Attention on a KV cache that holds only the latest positions, laid out as ONNX Runtime does.
#pragma once

#include "attention/driver.h"

namespace glufuse {

// A step that would evict keys which it still has to read runs on a copy of them, this many tokens
// at a time. It is fixed so that every plan gives the same bits.
constexpr size_t kStagedTokens = 1024;

// The problem's lengths and its bias count all the positions of a sequence. The caches' pasts and
// presents have one capacity, which is at least the window.
void AttendWithSlidingCache(Context& context, const AttentionDriver& driver,
                            const AttentionProblem& problem, const Cache (&caches)[2]);

}  // namespace glufuse
