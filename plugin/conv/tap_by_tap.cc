#include "conv/tap_by_tap.h"

#include <cmath>
#include <numeric>

#include "conv/direct.h"
#include "host/workers.h"

namespace glufuse {
namespace {

constexpr size_t kMaxTaps = 49, kMaxBlockPixels = 96;
// Each block reads all the weights, so the workspace must hold this many pixels, or all.
constexpr size_t kMinBlockPixels = 36;

// Returns the windows along an axis that have this tap inside the image.
Taps WindowsWith(const Axis& axis, size_t tap) {
  const auto windows_before = [&](size_t padded_position) {
    const size_t distance = padded_position - std::min(padded_position, tap * axis.dilation);
    return std::min(axis.output, axis.stride == 1 ? distance : CeilDiv(distance, axis.stride));
  };
  return {windows_before(axis.before), windows_before(axis.before + axis.input)};
}

size_t TapsInside(const Axis& axis) {
  size_t count = 0;
  for (size_t tap = 0; tap < axis.kernel; ++tap) count += WindowsWith(axis, tap).count();
  return count;
}

}  // namespace

// Adjacent pixels of the output.
struct TapByTap::Block {
  size_t first, pixels;
  float* rows;  // [tap][row][channel], with room for a row for each pixel
  float *sums, *totals;
  size_t* counts;                      // the rows of each tap
  uint8_t (*places)[kMaxBlockPixels];  // the pixel of each row of each tap
};

TapByTap::TapByTap(const Filters& filters, const Convolution& convolution, const ConvLimits& limits,
                   const InstructionSet& set)
    : filters_(filters),
      convolution_(convolution),
      kernels_(ConvKernelsFor(set)),
      floats_(*set.floats),
      row_floats_(Direct::RowFloats(filters.channels)),
      max_pixels_(std::min({limits.worker_bytes / (PixelFloats() * sizeof(float)), limits.pixels,
                            kMaxBlockPixels})) {}

size_t TapByTap::PixelFloats() const { return filters_.area * row_floats_ + 2 * kPanelColumns; }

double TapByTap::Cost() const {
  // A tap's weights must be whole steps of K.
  if (filters_.area > kMaxTaps || filters_.channels % kKStep || convolution_.gate ||
      max_pixels_ < std::min(kMinBlockPixels, convolution_.Pixels())) {
    return INFINITY;
  }
  // These are the costs of copying a value and of adding a sum, and of starting a row.
  constexpr size_t kCopyCost = 4, kAddCost = 4, kRowCost = 400;
  const Window& window = convolution_.window;
  const double rows =
      double(convolution_.batches) * double(TapsInside(window.y)) * double(TapsInside(window.x));
  const size_t N = filters_.Panels() * kPanelColumns;
  const size_t taps = window.y.LiveTaps().count() * window.x.LiveTaps().count();
  return std::max(rows, double(taps * kRowsOfOneWeight)) *
             double(filters_.channels * (N + kCopyCost) + N * kAddCost + kRowCost) +
         double(taps * filters_.Panels() * kProductCost);
}

void TapByTap::Run(Context& context) const {
  const size_t pixels = convolution_.Pixels(), panels = filters_.Panels();
  const size_t block = CeilDiv(pixels, CeilDiv(pixels, max_pixels_)),
               blocks = CeilDiv(pixels, block);
  const bool is_parallel = pixels * panels * filters_.PanelFloats() >= kMinParallelWork;
  const size_t items = blocks * panels;
  WorkerScratch workers(context, block * PixelFloats() * sizeof(float));
  const size_t grain = is_parallel ? CeilDiv(items, kMaxTasks) : items;
  ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
    // A block's rows stay in the thread's scratch, under the label index + 1.
    workers.WithLabel([&](float* scratch, size_t& label) {
      size_t counts[kMaxTaps];
      uint8_t places[kMaxTaps][kMaxBlockPixels];
      float* totals = scratch + block * kPanelColumns;
      for (size_t item = begin; item < end; ++item) {
        const size_t index = item / panels, first = index * block;
        const Block part{first,
                         std::min(block, pixels - first),
                         totals + block * kPanelColumns,
                         scratch,
                         totals,
                         counts,
                         places};
        if (item == begin || label != index + 1) Gather(part, label != index + 1);
        label = index + 1;
        Multiply(part, item % panels);
      }
    });
  });
}

// Lists the rows of each tap, and with `copies` also fills them.
void TapByTap::Gather(const Block& block, bool copies) const {
  const Axis &y = convolution_.window.y, &x = convolution_.window.x;
  std::fill_n(block.counts, filters_.area, 0);
  const size_t end = block.first + block.pixels, first_line = block.first / x.output;
  size_t batch = first_line / y.output, top = first_line % y.output;
  for (size_t start = first_line * x.output; start < end; start += x.output) {
    for (size_t column = 0; column < x.kernel; ++column) {
      Taps windows = WindowsWith(x, column);
      windows.begin = std::max(windows.begin, block.first - std::min(block.first, start));
      windows.end = std::min(windows.end, end - start);
      for (size_t row = 0; row < y.kernel && windows.begin < windows.end; ++row) {
        if (y.Position(top, row) >= y.input) continue;
        const size_t tap = row * x.kernel + column, done = block.counts[tap];
        std::iota(&block.places[tap][done], &block.places[tap][done] + windows.count(),
                  uint8_t(start + windows.begin - block.first));
        block.counts[tap] += windows.count();
        float* to = block.rows + (tap * block.pixels + done) * row_floats_;
        if (copies) CopyRows(batch, y.Position(top, row), windows, column, to);
      }
    }
    if (++top == y.output) top = 0, ++batch;
  }
}

// Copies the pixels of one line of the input that these windows have in one column of taps.
void TapByTap::CopyRows(size_t batch, size_t line, Taps windows, size_t column, float* to) const {
  const Axis& x = convolution_.window.x;
  for (size_t i = 0; i < convolution_.image_count; ++i) {
    const ImageSlice& image = convolution_.images[i];
    const size_t step = image.upsampling == 1 ? windows.count() : 1;
    for (size_t done = 0; done < windows.count(); done += step) {
      kernels_.copy({image.At(batch, line, x.Position(windows.begin + done, column)),
                     x.stride * image.pixel_stride, to + done * row_floats_, row_floats_,
                     image.channels, step});
    }
    to += image.channels;
  }
}

void TapByTap::Multiply(const Block& block, size_t panel) const {
  kernels_.copy({nullptr, 0, block.totals, 0, block.pixels * kPanelColumns, 1});
  Product product = {};
  product.panel.type = Type::kFloat32;
  product.columns = filters_.Columns(panel);
  product.k_count = filters_.channels;
  product.row_stride = row_floats_ * sizeof(float);
  product.chunk_stride = sizeof(FloatChunk);
  product.sums = block.sums;
  for (size_t tap = 0; tap < filters_.area; ++tap) {
    if (block.counts[tap] == 0) continue;
    product.panel.weights = filters_.At(panel, tap, 0);
    product.next_read = reinterpret_cast<uintptr_t>(filters_.At(panel, tap + 1, 0));
    product.rows = block.rows + tap * block.pixels * row_floats_;
    product.row_count = block.counts[tap];
    // This changes the order of the additions, so it must not depend on the size of the blocks.
    product.single_row = product.row_count == 1 && convolution_.Pixels() <= kMinBlockPixels;
    floats_.dense.multiply(product);
    kernels_.add_rows(block.sums, block.places[tap], product.row_count, block.totals);
  }
  convolution_.Finish(kernels_, {block.totals, kPanelColumns}, {block.first, block.pixels},
                      panel * kPanelColumns, product.columns);
}

}  // namespace glufuse
