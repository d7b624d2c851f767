// Tasks over windows that keep each channel to itself.
#pragma once

#include "conv/problem.h"
#include "host/workers.h"

namespace glufuse {

// Few pixels are divided by their channels too, in whole cache lines at every vector width.
constexpr size_t kFewOutputs = 16, kStripChannels = 64;

// Calls body(run, windows, channel) on parts that cover the output. `windows` lacks only weights
// and a divisor, and starts at `channel`.
template <class Body>
void ForEachWindows(Context& context, const Piece& image, size_t batches, const Window& window,
                    float* out, Body body) {
  // The results of a part stay in the L1 cache for whatever the body does next.
  constexpr size_t kPartFloats = 2048, kLeastPartPixels = 4;
  const size_t pixels = batches * window.OutputArea();
  const size_t strip =
      pixels < kFewOutputs ? std::min(kStripChannels, image.channels) : image.channels;
  const size_t strips = CeilDiv(image.channels, strip), items = strips * pixels;
  const size_t part = RoundUp(CeilDiv(kPartFloats, strip), kLeastPartPixels);
  const size_t cost = strip * (1 + window.Area() / kAdditionsPerElement);
  const Axis &y = window.y, &x = window.x;
  const auto reduce = [&](const Stretch& run, size_t channel) {
    const bool has_taps = run.rows.count() && run.columns.count();
    WindowRun windows = {};
    windows.taps = {nullptr, x.dilation * image.pixel_stride, y.dilation * image.line_stride};
    windows.rows = has_taps ? run.rows.count() : 0;
    windows.columns = run.columns.count();
    windows.step = x.stride * image.pixel_stride;
    windows.channels = std::min(strip, image.channels - channel);
    windows.out_stride = image.channels;
    for (size_t done = 0; done < run.count; done += part) {
      if (has_taps) {
        windows.taps.data = channel + image.At(run.batch, y.Position(run.y, run.rows.begin),
                                               x.Position(run.x + done, run.columns.begin));
      }
      windows.pixels = std::min(part, run.count - done);
      windows.out = out + (run.pixel + done) * image.channels + channel;
      Stretch some = run;
      some.pixel += done;
      body(some, windows, channel);
    }
  };
  ForEachRange(context, items, Grain(items, cost, 1), [&](size_t begin, size_t end) {
    while (begin < end) {
      const size_t first = begin % pixels, count = std::min(end - begin, pixels - first);
      const size_t channel = begin / pixels * strip;
      window.ForEachRun(first, first + count, [&](const Stretch& run) { reduce(run, channel); });
      begin += count;
    }
  });
}

}  // namespace glufuse
