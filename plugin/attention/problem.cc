#include "attention/problem.h"

namespace glufuse {

HeadsView ViewOf(Type type, const void* data, const Shape& shape, const Shape& axes) {
  size_t sizes[4] = {1, 1, 1, 1}, strides[4] = {};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const size_t source = axes.empty() ? axis : size_t(axes[axis]), place = 4 - shape.size() + axis;
    sizes[place] = size_t(shape[source]);
    strides[place] = sizes[place] == 1 ? 0 : ElementCount(shape, source + 1) * SizeOf(type);
  }
  char* bytes = static_cast<char*>(const_cast<void*>(data));
  const size_t channel_stride = strides[3] > SizeOf(type) ? strides[3] : 0;
  return {type,     bytes,    strides[0], strides[1], strides[2],
          sizes[0], sizes[1], sizes[2],   sizes[3],   channel_stride};
}

int64_t Visibility::Position(size_t batch, size_t query) const {
  return int64_t(first_position.value_or(Length(batch) - queries) + query);
}

Span Visibility::Of(size_t batch, size_t query) const {
  const auto [first, length] = kept ? kept[batch] : Span{0, Length(batch)};
  if (!is_causal) return {first, length};
  const size_t reach = size_t(std::max<int64_t>(Position(batch, query) + 1, 0));
  const size_t end = std::min(reach, length), anchor = window_stops_at_length ? end : reach;
  return {std::min(std::max(anchor - std::min(anchor, window), first), end), end};
}

}  // namespace glufuse
