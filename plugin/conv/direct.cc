#include "conv/direct.h"

namespace glufuse {
namespace {

class ToPixels final : public Epilogue {
 public:
  ToPixels(const ConvKernels& kernels, const Convolution& convolution, const Matrix& matrix,
           size_t first_pixel)
      : kernels_(kernels), convolution_(convolution), matrix_(matrix), first_pixel_(first_pixel) {}

  void Prefetch(const OutputTile& tile) const override {
    if (!convolution_.PaysToPrefetch()) return;
    convolution_.Prefetch({first_pixel_ + tile.row, tile.rows}, tile.panel * kPanelColumns,
                          matrix_.Columns(tile.panel));
  }

  void DescribeDestination(const OutputTile& tile, Destination& to) const override {
    if (matrix_.Columns(tile.panel) < kPanelColumns) return;
    to = convolution_.DestinationOf(first_pixel_ + tile.row, tile.panel * kPanelColumns);
  }

  void Finish(const OutputTile& tile, float* sums, const float*) const override {
    convolution_.Finish(kernels_, {sums, kPanelColumns}, {first_pixel_ + tile.row, tile.rows},
                        tile.panel * kPanelColumns, matrix_.Columns(tile.panel));
  }

 private:
  const ConvKernels& kernels_;
  const Convolution& convolution_;
  const Matrix& matrix_;
  size_t first_pixel_;
};

Taps LiveTaps(const Filters& filters, const Window& window) {
  const Taps rows = window.y.LiveTaps(), columns = window.x.LiveTaps();
  size_t begin = rows.begin * window.x.kernel + columns.begin;
  // The product reads whole steps of K, which must not run past the panel's padding.
  while (begin * filters.channels % kKStep) --begin;
  return {begin, (rows.end - 1) * window.x.kernel + columns.end};
}

}  // namespace

Direct::Direct(const Filters& filters, const Convolution& convolution, const InstructionSet& set)
    : convolution_(convolution),
      kernels_(ConvKernelsFor(set)),
      encoding_(Float32Rows(set)),
      taps_(LiveTaps(filters, convolution.window)),
      K_(taps_.count() * filters.channels),
      padded_K_(RoundUp(K_, kKStep)),
      row_floats_(RowFloats(K_)),
      matrix_(Matrix::OfFloats(encoding_, filters.At(0, taps_.begin, 0), K_, filters.columns)) {
  matrix_.part_strides[0] = filters.PanelFloats() * sizeof(float);
}

double Direct::Cost() const {
  constexpr size_t kCopyCost = 4;  // for each value of a row
  const size_t N = matrix_.Panels() * kPanelColumns + (IsInPlace() ? 0 : kCopyCost);
  const size_t rows = std::max(convolution_.Pixels(), kRowsOfOneWeight);
  return double(rows) * double(padded_K_ + kRowChannels) * double(N) + kSetupCost;
}

GemmShape Direct::ProductShape() const {
  const size_t row_bytes = IsInPlace() ? 0 : row_floats_ * sizeof(float);
  const size_t weights = matrix_.Panels() * kPanelColumns * padded_K_;
  return {convolution_.Pixels(), row_bytes, weights, weights * sizeof(float), K_};
}

void Direct::Run(Context& context, const GemmLimits& limits) const {
  const GemmShape shape = ProductShape();
  const bool is_in_place = shape.row_bytes == 0;
  GemmDriver(context, encoding_, limits, shape).ForEachBlock([&](RowBlock& block) {
    const size_t first = block.first_row();
    const ImageSlice& image = convolution_.images[0];
    const ToPixels epilogue(kernels_, convolution_, matrix_, first);
    const Job job{&matrix_, 1, 0, matrix_.Panels(), &epilogue};
    if (is_in_place) {
      const float* pixels = image.data + first * image.pixel_stride;
      return block.Multiply(Rows::Plain(encoding_, pixels, image.pixel_stride), K_, &job, 1);
    }
    float* rows = block.Take(shape.row_bytes);
    block.ForEachRows(CeilDiv(K_, 2), [&](size_t begin, size_t end) {
      Im2Col(first + begin, first + end, rows + begin * row_floats_);
    });
    block.Multiply(Rows::Plain(encoding_, rows, row_floats_), K_, &job, 1);
  });
}

void Direct::RunRectangle(const Rectangle& part, size_t begin, size_t end, float* scratch,
                          size_t capacity) const {
  const size_t pixels = part.height * part.width, side = convolution_.window.x.output;
  if (pixels > capacity) {
    const bool by_lines = part.height > 1;
    for (size_t i = 0; i < (by_lines ? part.height : part.width); ++i) {
      const size_t first = part.first_pixel + i * (by_lines ? side : part.step);
      RunRectangle({first, by_lines ? part.width : 1, 1, part.step}, begin, end, scratch, capacity);
    }
    return;
  }
  float* rows = scratch + pixels * kPanelColumns;
  const size_t adjacent = part.step == 1 ? part.width : 1;
  for (size_t i = 0; i < pixels; i += adjacent) {
    const size_t first = part.first_pixel + i / part.width * side + i % part.width * part.step;
    Im2Col(first, first + adjacent, rows + i * row_floats_);
  }
  Product product = {};
  product.k_count = padded_K_;
  product.rows = rows;
  product.row_count = pixels;
  product.row_stride = row_floats_ * sizeof(float);
  product.chunk_stride = sizeof(FloatChunk);
  product.sums = scratch;
  for (size_t panel = begin; panel < end; ++panel) {
    product.panel = matrix_.PanelAt(panel);
    product.columns = matrix_.Columns(panel);
    product.next_read = matrix_.AddressOf(panel + 1, 0);
    matrix_.multiply(product);
    convolution_.Finish(kernels_, {scratch, kPanelColumns, part.width * kPanelColumns}, part,
                        panel * kPanelColumns, product.columns);
  }
}

// Whether the input's pixels can serve as the rows of the product without a copy, as in most 1x1
// convolutions. That needs one live tap, which lies on each result's own pixel.
bool Direct::IsInPlace() const {
  const ImageSlice& image = convolution_.images[0];
  const Axis &y = convolution_.window.y, &x = convolution_.window.x;
  for (const Axis* axis : {&y, &x}) {
    const size_t tap = axis == &y ? taps_.begin / x.kernel : taps_.begin % x.kernel;
    const size_t last = axis->input - 1;
    if (axis->input != axis->output || axis->Position(0, tap) != 0 ||
        axis->Position(last, tap) != last) {
      return false;
    }
  }
  return taps_.count() == 1 && convolution_.images.size() == 1 && image.upsampling == 1 &&
         !convolution_.gate && K_ == padded_K_ && !Rows::Collide(image.pixel_stride);
}

// Copies the windows of the output's pixels [begin, end) into rows.
void Direct::Im2Col(size_t begin, size_t end, float* rows) const {
  convolution_.window.ForEachRun(begin, end, [&](const PixelRun& run) {
    Im2ColRun(run, rows + (run.pixel - begin) * row_floats_);
  });
}

void Direct::Im2ColRun(const PixelRun& run, float* rows) const {
  const Convolution& convolution = convolution_;
  const Axis &y = convolution.window.y, &x = convolution.window.x;
  const bool is_whole = run.rows.count() * run.columns.count() == taps_.count();
  if (const size_t start = is_whole ? K_ : 0; start < padded_K_) {
    // Zeroing a whole step of K is cheaper than zeroing a part of one.
    const size_t step = start / kKStep * kKStep;
    kernels_.copy({nullptr, 0, rows + step, row_floats_, padded_K_ - step, run.count});
  }
  const float* gate =
      convolution.gate + (convolution.gate ? run.batch * convolution.gate_stride : 0);
  size_t channel = 0;
  for (const ImageSlice& image : convolution.images) {
    const size_t taps = convolution.HasAdjacentTaps(image) ? run.columns.count() : 1;
    const size_t pixels = image.upsampling == 1 ? run.count : 1;
    for (size_t row = run.rows.begin; row < run.rows.end; ++row) {
      for (size_t column = run.columns.begin; column < run.columns.end; column += taps) {
        float* to = rows + (row * x.kernel + column - taps_.begin) * convolution.channels + channel;
        for (size_t done = 0; done < run.count; done += pixels) {
          const float* from =
              image.At(run.batch, y.Position(run.y, row), x.Position(run.x + done, column));
          kernels_.copy({from, x.stride * image.pixel_stride, to + done * row_floats_, row_floats_,
                         taps * image.channels, pixels, gate ? gate + channel : nullptr});
        }
      }
    }
    channel += image.channels;
  }
}

}  // namespace glufuse
