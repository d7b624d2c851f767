#include "conv/line_by_line.h"

#include <cmath>

#include "gemm/driver.h"
#include "host/workers.h"

namespace glufuse {
namespace {

// These bound a block's sums and its gated input, which both lie on the stack.
constexpr size_t kMaxLinePixels = 64, kMaxGatedValues = 4096;
// Each block reads all the weights, so they must stay in the L2 cache. The first block waits for
// them, so they must be smaller still unless many pixels follow.
constexpr size_t kMaxCachedWeightBytes = 512 << 10, kMaxColdWeightBytes = 256 << 10;
constexpr size_t kManyPixels = 1536;
// Prefetching an input of up to this size only costs time.
constexpr size_t kMaxCachedInputBytes = 64 << 10;
constexpr size_t kEnoughBlocks = 16;  // to keep many threads busy

bool IsPointwise(const Axis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.output == axis.input;
}

Axis PointwiseAxis(size_t size) { return {1, 1, 1, 0, 0, size, size, {0, size}}; }

}  // namespace

// Adjacent pixels in one line of the output.
struct LineByLine::Block {
  size_t batch = 0, top = 0, left = 0, pixels = 0;
  Taps rows;
  LineSource sources[kMaxImages];
  alignas(kCacheLine) float gated[kMaxGatedValues];  // its input times the gate, if there is one
};

LineByLine::LineByLine(const Filters& filters, const Convolution& convolution, const float* zeros,
                       const InstructionSet& set)
    : filters_(filters),
      convolution_(convolution),
      zeros_(zeros),
      kernels_(ConvKernelsFor(set)),
      batches_(convolution.batches),
      y_(convolution.window.y),
      x_(convolution.window.x),
      columns_(x_.LiveTaps()),
      passes_(filters.Passes()) {
  if (!IsPointwise(y_) || !IsPointwise(x_)) return;
  // With a gate the images stay apart, because each has its own.
  if (!convolution.gate) batches_ = 1;
  y_ = PointwiseAxis(1);
  x_ = PointwiseAxis(convolution.gate ? convolution.window.OutputArea() : convolution.Pixels());
}

size_t LineByLine::WindowValues() const {
  return y_.LiveTaps().count() * columns_.count() * filters_.channels;
}

// A gated block is copied, and must fit on the stack.
size_t LineByLine::MaxBlockPixels() const {
  if (!convolution_.gate) return kMaxLinePixels;
  const size_t tiles = kMaxGatedValues / (kMaxTilePixels * filters_.channels);
  return std::min(kMaxLinePixels, tiles * kMaxTilePixels);
}

bool LineByLine::Applies(const ConvLimits& limits) const {
  for (const ImageSlice& image : convolution_.images) {
    if (image.upsampling > 1 || Rows::Collide(x_.stride * image.pixel_stride)) return false;
  }
  if (convolution_.gate && !(IsPointwise(y_) && IsPointwise(x_) && MaxBlockPixels())) return false;
  const size_t pixels = convolution_.Pixels();
  const size_t max_bytes = pixels >= kManyPixels ? kMaxCachedWeightBytes : kMaxColdWeightBytes;
  return std::min(pixels, kMaxLinePixels) <= limits.pixels &&
         WindowValues() * filters_.columns * sizeof(float) <= max_bytes;
}

double LineByLine::Cost(const ConvLimits& limits) const {
  if (!Applies(limits)) return INFINITY;
  // Half a panel alone waits for its pixels, as if it had this many filters.
  constexpr size_t kMinFilters = 22;
  // With fewer sums than this, each multiply-add waits for the one before it.
  constexpr size_t kMinSums = 4 * kPanelColumns;
  const size_t filters = std::max(kMinFilters, RoundUp(filters_.columns, kHalfPanel));
  const double sums = std::max(double(x_.output) * double(filters), double(passes_ * kMinSums));
  // Pointing a tile at a row of taps takes as long as one more channel.
  const size_t row_values = columns_.count() * filters_.channels + convolution_.images.size();
  const size_t starts = BlocksInLine() * passes_;
  return double(batches_) * (double(y_.TapsInside()) * double(row_values) * sums +
                             double(y_.output) * double(starts) * kProductCost);
}

bool LineByLine::IsParallel() const {
  const size_t filters = RoundUp(filters_.columns, kHalfPanel);
  return convolution_.Pixels() * WindowValues() * filters >= kMinParallelConvWork;
}

void LineByLine::Run(Context& context) const {
  const size_t items = batches_ * y_.output * BlocksInLine() * passes_;
  if (!IsParallel()) return RunItems(0, items);
  // If the blocks are many, a task takes all their filters, so that each core reads other pixels.
  const size_t step = items >= kEnoughBlocks * passes_ ? passes_ : 1;
  ForEachRange(context, items, RoundUp(CeilDiv(items, kMaxTasks), step),
               [&](size_t begin, size_t end) { RunItems(begin, end); });
}

size_t LineByLine::BlocksInLine() const {
  if (x_.output > MaxBlockPixels()) return CeilDiv(x_.output, MaxBlockPixels());
  // The threads divide a single short line, if they cannot divide its panels evenly.
  const bool is_divisible = batches_ * y_.output == 1 && x_.output > kMaxTilePixels;
  return is_divisible && filters_.HasUnevenPanels() && IsParallel() ? 2 : 1;
}

// An item is one pass over one block.
void LineByLine::RunItems(size_t begin, size_t end) const {
  const size_t across = BlocksInLine();
  const size_t pixels = RoundUp(QuickCeilDiv(x_.output, across), kMaxTilePixels);
  Block block;
  size_t pass = 0;
  if (begin) {
    const size_t index = begin / passes_, line = index / across;
    block.batch = line / y_.output;
    block.top = line % y_.output;
    block.left = index % across * pixels;
    pass = begin % passes_;
  }
  for (size_t item = begin; item < end; ++item) {
    block.pixels = std::min(pixels, x_.output - block.left);
    if (item == begin || pass == 0) FindSources(block);
    Multiply(block, pass);
    if (++pass == passes_) pass = 0, block.left += pixels;
    if (block.left >= x_.output) block.left = 0, ++block.top;
    if (block.top == y_.output) block.top = 0, ++block.batch;
  }
}

void LineByLine::FindSources(Block& block) const {
  block.rows = y_.TapsOf(block.top);
  for (size_t i = 0; block.rows.count() && i < convolution_.images.size(); ++i) {
    const ImageSlice& image = convolution_.images[i];
    const float* first = image.At(block.batch, y_.Position(block.top, block.rows.begin), 0);
    block.sources[i] = {{first, image.pixel_stride, y_.dilation * image.line_stride},
                        image.channels};
  }
  if (!convolution_.gate) return;
  const float* gate = convolution_.gate + block.batch * convolution_.gate_stride;
  for (size_t i = 0, channel = 0; i < convolution_.images.size(); ++i) {
    auto& [image, channels] = block.sources[i];
    kernels_.copy({image.data + block.left * image.pixel_stride, image.pixel_stride,
                   block.gated + channel, filters_.channels, channels, block.pixels,
                   gate + channel});
    image = {block.gated + channel, filters_.channels};
    channel += channels;
  }
}

LineKind LineByLine::Kind() const {
  if (x_.output <= kMaxShortLine) return LineKind::kShort;
  const size_t values = batches_ * y_.input * x_.input * filters_.channels;
  return values * sizeof(float) <= kMaxCachedInputBytes ? LineKind::kCached : LineKind::kStreamed;
}

Grid<const float> LineByLine::ResidualToPrefetch(size_t pixel, size_t column) const {
  const ImageSlice& residual = convolution_.residual;
  // A residual of one pixel for each image stays in the cache.
  if (!residual.pixel_stride || convolution_.is_glu || !convolution_.PaysToPrefetch()) return {};
  return {residual.data + pixel * residual.pixel_stride + column, residual.pixel_stride};
}

void LineByLine::Multiply(const Block& block, size_t pass) const {
  const size_t pixel = (block.batch * y_.output + block.top) * x_.output + block.left;
  const size_t column = pass * kPanelColumns;
  const size_t filters = filters_.ColumnsOfPass(pass, passes_);
  alignas(kCacheLine) float sums[kMaxLinePixels * kMaxPassFilters];
  const LineProducts products = {
      .sources = block.sources,
      .source_count = convolution_.images.size(),
      .has_adjacent_taps = convolution_.HasAdjacentTaps(convolution_.images[0]),
      .rows = block.rows.count(),
      .columns = columns_.count(),
      .stride = x_.stride,
      .dilation = x_.dilation,
      .left = convolution_.gate ? 0 : x_.Position(block.left, columns_.begin),
      .width = x_.input,
      .zeros = zeros_,
      .weights = filters_.At(pass, block.rows.begin * x_.kernel + columns_.begin, 0),
      .row_stride = x_.kernel * filters_.channels * kPanelColumns,
      .panel_stride = filters_.PanelFloats(),
      .filters = filters,
      .pixels = block.pixels,
      .kind = Kind(),
      .sums = sums,
      .destination =
          filters % kHalfPanel ? Destination{} : convolution_.DestinationOf(pixel, column),
      .residual = ResidualToPrefetch(pixel, column),
  };
  kernels_.multiply_line(products);
  if (products.destination.out) return;
  convolution_.Finish(kernels_, {sums, kMaxPassFilters}, {pixel, block.pixels}, column, filters);
}

}  // namespace glufuse
