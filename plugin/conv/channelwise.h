// Divides depthwise convolutions and pools, which never mix channels, into tasks.
#pragma once

#include "conv/problem.h"
#include "host/workers.h"

namespace glufuse {

// An output of few pixels is also divided by channels. A strip is whole cache lines, and whole
// vectors at every SIMD width.
constexpr size_t kFewOutputs = 16, kStripChannels = 64;

// Calls body(run, windows, channel) on parts that cover the output. `windows` starts at `channel`,
// and the body has only to set its weights or its divisor.
template <class Body>
void ForEachWindows(Context& context, const ImageSlice& image, size_t batches, const Window& window,
                    float* out, Body body) {
  // The results of a part take 8 KiB, so they are still in the L1 cache for the epilogue.
  constexpr size_t kPartFloats = 2048, kMinPartPixels = 4;
  const size_t pixels = batches * window.OutputArea();
  const size_t strip =
      pixels < kFewOutputs ? std::min(kStripChannels, image.channels) : image.channels;
  const size_t strips = CeilDiv(image.channels, strip), items = strips * pixels;
  const size_t part = RoundUp(CeilDiv(kPartFloats, strip), kMinPartPixels);
  const size_t cost = strip * (1 + window.Area() / kAdditionsPerElement);
  const Axis &y = window.y, &x = window.x;
  const auto reduce = [&](const PixelRun& run, size_t channel) {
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
      PixelRun some = run;
      some.pixel += done;
      body(some, windows, channel);
    }
  };
  ForEachRange(context, items, Grain(items, cost, 1), [&](size_t begin, size_t end) {
    while (begin < end) {
      const size_t first = begin % pixels, count = std::min(end - begin, pixels - first);
      const size_t channel = begin / pixels * strip;
      window.ForEachRun(first, first + count, [&](const PixelRun& run) { reduce(run, channel); });
      begin += count;
    }
  });
}

}  // namespace glufuse
