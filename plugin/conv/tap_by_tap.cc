#include "conv/tap_by_tap.h"

#include <cmath>

#include "host/workers.h"

namespace glufuse {
namespace {

constexpr size_t kMaxTaps = 49;
constexpr size_t kMaxBlockPixels = 64;  // the bits of LiveTap::pixels

uint64_t Bits(size_t first, size_t count) {
  return count ? ~uint64_t{0} >> (kMaxBlockPixels - count) << first : 0;
}

// Threads pay sooner on a few pixels, since there is almost nothing for the cores to exchange.
constexpr size_t kMaxFewPixels = 4, kMinParallelFewCost = kMinParallelConvWork * 7 / 10;

// If the panels do not divide evenly between two threads, the blocks do.
size_t CountBlocks(const Filters& filters, size_t pixels) {
  const size_t blocks = CeilDiv(pixels, kMaxBlockPixels);
  return filters.HasUnevenPanels() && pixels >= 2 * kMaxTileRows ? RoundUp(blocks, 2) : blocks;
}

}  // namespace

// Adjacent pixels of the output.
struct TapByTap::Block {
  size_t first, pixels;
  size_t origins[kMaxBlockPixels];  // as in TapProducts
  LiveTap taps[kMaxTaps];
  size_t tap_count;
};

// The height of a register tile changes its rounding, so the blocks depend on the sizes alone.
TapByTap::TapByTap(const Filters& filters, const Convolution& convolution,
                   const InstructionSet& set)
    : filters_(filters),
      convolution_(convolution),
      kernels_(ConvKernelsFor(set)),
      block_pixels_(
          QuickCeilDiv(convolution.Pixels(), CountBlocks(filters, convolution.Pixels()))) {}

bool TapByTap::Applies(const ConvLimits& limits) const {
  for (const ImageSlice& image : convolution_.images) {
    if (image.upsampling > 1) return false;
  }
  return filters_.area <= kMaxTaps && !convolution_.gate && block_pixels_ <= limits.pixels;
}

double TapByTap::Cost(const ConvLimits& limits) const {
  if (!Applies(limits)) return INFINITY;
  // These are the costs of listing a block's taps, and of starting one of them in one pass.
  constexpr size_t kListCost = 8000, kTapCost = 2 * kProductCost;
  const Window& window = convolution_.window;
  const double rows =
      double(convolution_.batches) * double(window.y.TapsInside()) * double(window.x.TapsInside());
  const size_t taps = window.y.LiveTaps().count() * window.x.LiveTaps().count();
  const size_t channels = filters_.channels + convolution_.images.size() * kRowChannels;
  const size_t block_cost = kListCost + taps * filters_.Passes() * kTapCost;
  return std::max(rows, double(taps * kRowsOfOneWeight)) *
             double(channels * ChargedColumns(filters_)) +
         double(CeilDiv(convolution_.Pixels(), kMaxBlockPixels)) * double(block_cost);
}

void TapByTap::Run(Context& context, double cost) const {
  const size_t blocks = QuickCeilDiv(convolution_.Pixels(), block_pixels_);
  const bool has_few_pixels = convolution_.Pixels() <= kMaxFewPixels;
  const bool is_parallel = cost >= (has_few_pixels ? kMinParallelFewCost : kMinParallelConvWork);
  // With a single block, the threads need every panel as a task.
  const size_t passes = is_parallel && blocks == 1 ? filters_.Panels() : filters_.Passes();
  const size_t items = blocks * passes;
  const size_t grain = is_parallel ? CeilDiv(items, kMaxTasks) : items;
  ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
    Block block;
    size_t index = begin / passes, pass = begin % passes;
    for (size_t item = begin; item < end; ++item) {
      if (item == begin || pass == 0) List(index * block_pixels_, block);
      Multiply(block, pass, filters_.ColumnsOfPass(pass, passes));
      if (++pass == passes) pass = 0, ++index;
    }
  });
}

// Describes the block that starts at this pixel.
void TapByTap::List(size_t first, Block& block) const {
  const Axis &y = convolution_.window.y, &x = convolution_.window.x;
  block.first = first;
  block.pixels = std::min(block_pixels_, convolution_.Pixels() - first);
  // The pixels that have each row of taps inside the image, and each column.
  uint64_t with_row[kMaxTaps], with_column[kMaxTaps];
  Taps windows[kMaxTaps];
  for (size_t row = 0; row < y.kernel; ++row) with_row[row] = 0;
  for (size_t column = 0; column < x.kernel; ++column) {
    with_column[column] = 0;
    windows[column] = x.WindowsWith(column);
  }
  size_t left = 0, top = 0, batch = 0;
  if (first)
    left = first % x.output, top = first / x.output % y.output, batch = first / x.output / y.output;
  for (size_t done = 0, count; done < block.pixels; done += count, left = 0) {
    count = std::min(x.output - left, block.pixels - done);
    const size_t origin = (batch * y.input + y.Position(top, 0)) * x.input + x.Position(left, 0);
    for (size_t i = 0; i < count; ++i) block.origins[done + i] = origin + i * x.stride;
    for (size_t row = 0; row < y.kernel; ++row) {
      if (y.Position(top, row) < y.input) with_row[row] |= Bits(done, count);
    }
    for (size_t column = 0; column < x.kernel; ++column) {
      const size_t begin = std::clamp(windows[column].begin, left, left + count);
      const size_t end = std::clamp(windows[column].end, left, left + count);
      with_column[column] |= Bits(done + begin - left, end - begin);
    }
    if (++top == y.output) top = 0, ++batch;
  }
  block.tap_count = 0;
  for (size_t row = 0; row < y.kernel; ++row) {
    for (size_t column = 0; column < x.kernel; ++column) {
      const uint64_t pixels = with_row[row] & with_column[column];
      const size_t distance = row * y.dilation * x.input + column * x.dilation;
      if (pixels) block.taps[block.tap_count++] = {pixels, row * x.kernel + column, distance};
    }
  }
}

void TapByTap::Multiply(const Block& block, size_t pass, size_t columns) const {
  alignas(kCacheLine) float totals[kMaxBlockPixels * kMaxPassFilters];
  kernels_.copy({nullptr, 0, totals, 0, block.pixels * kMaxPassFilters, 1});
  size_t channel = 0;
  for (const ImageSlice& image : convolution_.images) {
    kernels_.multiply_taps({
        .taps = block.taps,
        .tap_count = block.tap_count,
        .origins = block.origins,
        .image = image.data,
        .pixel_stride = image.pixel_stride,
        .channels = image.channels,
        .weights = filters_.At(pass, 0, channel),
        .tap_stride = filters_.channels * kPanelColumns,
        .panel_stride = filters_.PanelFloats(),
        .columns = columns,
        .totals = totals,
    });
    channel += image.channels;
  }
  convolution_.Finish(kernels_, {totals, kMaxPassFilters}, {block.first, block.pixels},
                      pass * kPanelColumns, columns);
}

}  // namespace glufuse
