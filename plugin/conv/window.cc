#include "conv/window.h"

namespace glufuse {
namespace {

Shape ReadSides(const Attributes& attributes, const std::string& name, size_t count, int64_t min) {
  const Shape sides = attributes.FindInts(name).value_or(Shape{});
  const auto is_valid = [=](int64_t side) { return side >= min && side <= kMaxSide; };
  if (sides.size() != count || !std::all_of(sides.begin(), sides.end(), is_valid)) {
    Fail("attribute '" + name + "' must have " + std::to_string(count) + " integers from " +
         std::to_string(min) + " to " + std::to_string(kMaxSide));
  }
  return sides;
}

}  // namespace

void Axis::Fit(size_t size, Padding padding, Overhang overhang) {
  // An empty tensor can have any size along another axis.
  if (size > size_t{1} << 40) Fail("an image's side is too long");
  const size_t reach = Span();
  if (padding != Padding::kStated) {
    const size_t needed = RoundUp(size, stride) + reach, held = size + stride;
    const size_t total = needed - std::min(needed, held);
    before = (total + (padding == Padding::kSameLower)) / 2;
    after = total - before;
  }
  const int64_t slack = int64_t(size + before + after) - int64_t(reach);
  // The division rounds toward zero, as in ONNX Runtime's pools.
  const int64_t steps = stride == 1 ? slack : slack / int64_t(stride);
  if (steps < -1 || (slack < 0 && overhang == Overhang::kFails)) {
    Fail("a side of " + std::to_string(size) + " is shorter than the window");
  }
  input = size;
  output = slack < 0 && overhang == Overhang::kGivesNothing ? 0 : size_t(steps + 1);
  whole = {QuickCeilDiv(before, stride),
           size + before < reach ? 0 : QuickCeilDiv(size + before - reach + 1, stride)};
}

Taps Axis::TapsOf(size_t window) const {
  if (window >= whole.begin && window < whole.end) return {0, kernel};
  const auto taps_before = [&](size_t padded_position) {
    const size_t distance = padded_position - std::min(padded_position, window * stride);
    return std::min(kernel, QuickCeilDiv(distance, dilation));
  };
  return {taps_before(before), taps_before(before + input)};
}

Taps Axis::LiveTaps() const {
  const Taps live = {TapsOf(output - 1).begin, TapsOf(0).end};
  return live.begin < live.end ? live : Taps{0, kernel};
}

Taps Axis::WindowsWith(size_t tap) const {
  const auto windows_before = [&](size_t padded_position) {
    const size_t distance = padded_position - std::min(padded_position, tap * dilation);
    return std::min(output, QuickCeilDiv(distance, stride));
  };
  return {windows_before(before), windows_before(before + input)};
}

size_t Axis::TapsInside() const {
  size_t count = 0;
  for (size_t tap = 0; tap < kernel; ++tap) count += WindowsWith(tap).count();
  return count;
}

size_t Axis::EndOfRun(size_t window) const {
  return window >= whole.begin && window < whole.end ? whole.end : window + 1;
}

Window Window::Read(const Attributes& attributes, Padding padding) {
  const size_t count = attributes.FindInts("kernel_shape").value_or(Shape{}).size() == 1 ? 1 : 2;
  const Shape kernel = ReadSides(attributes, "kernel_shape", count, 1);
  const Shape strides = ReadSides(attributes, "strides", count, 1);
  const Shape dilations = ReadSides(attributes, "dilations", count, 1);
  const Shape pads = ReadSides(attributes, "pads", 2 * count, 0);
  const auto axis = [&](size_t i) {
    return Axis{size_t(kernel[i]), size_t(strides[i]), size_t(dilations[i]), size_t(pads[i]),
                size_t(pads[i + count])};
  };
  return {count == 1 ? Axis{} : axis(0), axis(count - 1), padding, count};
}

Window Window::On(size_t height, size_t width, Overhang overhang) const {
  Window fitted = *this;
  fitted.y.Fit(height, padding, overhang);
  fitted.x.Fit(width, padding, overhang);
  return fitted;
}

}  // namespace glufuse
