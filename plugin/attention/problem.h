// Describes one run of attention by the strides of its tensors, whichever op it comes from.
#pragma once

#include <algorithm>

#include "attention/transform.h"
#include "host/host.h"
#include "kernels/attention/table.h"
#include "kernels/dispatch.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(AttentionKernels, attention)

struct Span {
  size_t begin, end;
};

// A tensor viewed as [batch][head][position][head_dim], in which one of the last two axes is
// contiguous. A stride of 0 broadcasts.
struct HeadsView {
  char* At(size_t batch, size_t head, size_t position) const {
    return data + batch * batch_stride + head * head_stride + position * position_stride;
  }
  HeadsView Batches(Span some) const {
    HeadsView part = *this;
    part.data = At(some.begin, 0, 0);
    part.batches = some.end - some.begin;
    return part;
  }
  HeadsView Positions(Span some) const {
    HeadsView part = *this;
    part.data = At(0, 0, some.begin);
    part.positions = some.end - some.begin;
    return part;
  }

  Type type = Type::kUndefined;
  char* data = nullptr;
  size_t batch_stride = 0, head_stride = 0, position_stride = 0;  // in bytes
  size_t batches = 1, heads = 1, positions = 1, head_dim = 1;
  // The bytes between the values of one head, if those are not adjacent. They are then float32.
  size_t channel_stride = 0;
};

// Views a tensor of rank up to 4 as if it were transposed by `axes`, which must leave the last axis
// among the last two.
HeadsView ViewOf(Type type, const void* data, const Shape& shape, const Shape& axes = {});

// Which keys a query sees, apart from any mask.
struct Visibility {
  size_t Length(size_t batch) const { return last_keys ? size_t(last_keys[batch]) + 1 : keys; }
  // Returns a query's position among the keys. It is negative if the queries end where the keys do
  // and outnumber them.
  int64_t Position(size_t batch, size_t query) const;
  Span Of(size_t batch, size_t query) const;
  // Returns the queries that are computed. The others give zeros.
  Span Queries(size_t batch) const { return kept ? kept[batch] : Span{0, queries}; }

  size_t queries = 0, keys = 0;
  // The last key of each batch entry, if their lengths differ.
  const int32_t* last_keys = nullptr;
  bool is_causal = false;
  // The position of the first query. Without it, the queries end where the keys do.
  std::optional<size_t> first_position = {};
  size_t window = SIZE_MAX;
  // Whether the window stays at the last key for queries that are padding, instead of moving on
  // with them.
  bool window_stops_at_length = false;
  // Whether hidden keys get the lowest float added to their scores, instead of being left out. They
  // can then still count.
  bool adds_lowest = false;
  // For each batch entry, the positions outside which there is only padding, if there is any.
  const Span* kept = nullptr;
};

// Which softmax weights become zeros. The values are those of the attribute `guard`.
enum class Guard { kNone = 0, kNanRows = 1, kHiddenRows = 2, kHiddenKeys = 3 };

// result = softmax(select(keep, cap(scale q k) + bias_scale bias, fill) + mask) v
struct AttentionProblem {
  HeadsView query, key, value, result;
  // An absent mask has no data. A mask's last axis, its head_dim, runs over the keys.
  HeadsView bias, keep, mask;
  float scale = 1, softcap = 0, fill = 0, bias_scale = 1;
  Guard guard = Guard::kNone;
  // Whether the guard takes a row for hidden if its bias turns every score into the lowest float.
  bool bias_hides_rows = false;
  // If set, each head has one more score, whose key has no value.
  const float* sinks = nullptr;
  HeadTransform query_transform;
  Visibility visibility;
};

}  // namespace glufuse
