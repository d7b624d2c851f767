// One run of attention, in terms that do not depend on the op: tensors by their strides.
#pragma once

#include <algorithm>

#include "host/host.h"
#include "kernels/attention/table.h"

namespace glufuse {

struct Span {
  size_t begin, end;
};

// A tensor as [batch][head][position], and then a contiguous row. A stride of 0 broadcasts.
struct Heads {
  char* At(size_t batch, size_t head, size_t position) const {
    return data + batch * batch_stride + head * head_stride + position * position_stride;
  }

  Type type = Type::kUndefined;
  char* data = nullptr;
  size_t batch_stride = 0, head_stride = 0, position_stride = 0;  // in bytes
  size_t batches = 1, heads = 1, positions = 1, depth = 1;
};

// The tensor after a Transpose by `axes`, which keeps the last in place. Up to rank 4.
Heads ViewOf(Type type, const void* data, const Shape& shape, const Shape& axes = {});

// The cosines and sines of each position.
struct RotaryTable {
  Rotation At(size_t position, Type type) const {
    const size_t start = position * rotation.pairs * SizeOf(type);
    if (!rotation.pairs) return {};
    return {Offset(rotation.cosines, start), Offset(rotation.sines, start), rotation.pairs,
            rotation.interleaved};
  }

  Rotation rotation = {};
};

// Which keys a query sees, apart from any mask.
struct Visibility {
  size_t Length(size_t batch) const { return last_keys ? size_t(last_keys[batch]) + 1 : keys; }
  // Of a query among the keys. It is negative if there are more queries than keys to end with.
  int64_t Position(size_t batch, size_t query) const;
  Span Of(size_t batch, size_t query) const;

  size_t queries = 0, keys = 0;
  const int32_t* last_keys = nullptr;  // of each batch entry, if they differ
  bool is_causal = false;
  std::optional<size_t> first_position = {};  // or else the queries end where the keys do
  size_t window = SIZE_MAX;
  bool window_stops_at_length = false;  // and does not follow the queries that are padding
  bool adds_lowest = false;             // to the other keys' scores, which then may still count
};

// The values are those of a node's attribute `guard`. Such rows give zeros.
enum class Guard { kNone = 0, kNanRows = 1, kHiddenRows = 2 };

// result = softmax(select(keep, cap(scale q k) + bias, fill) + mask) v
struct Problem {
  Heads query, key, value, result;
  // Absent ones have no data. Their depth runs over the keys.
  Heads bias, keep, mask;
  float scale = 1, softcap = 0, fill = 0;
  Guard guard = Guard::kNone;
  RotaryTable rotary;  // for the queries
  Visibility visibility;
};

}  // namespace glufuse
