#include "conv/direct.h"

namespace glufuse {
namespace {

class ToPixels final : public Epilogue {
 public:
  ToPixels(const ConvKernels& kernels, const Convolution& convolution, size_t first_pixel)
      : kernels_(kernels), convolution_(convolution), first_pixel_(first_pixel) {}

  // Pixels are written in order, so the hardware prefetches their cache lines by itself.
  void Prefetch(const OutputTile&) const override {}

  void Finish(const OutputTile& tile, float* sums, const float*) const override {
    const size_t channel = tile.panel * kPanelColumns;
    const size_t channels = std::min(kPanelColumns, convolution_.out_channels - channel);
    kernels_.finish(convolution_.activation,
                    convolution_.EpilogueAt({sums, kPanelColumns}, first_pixel_ + tile.row,
                                            tile.rows, channel, channels));
  }

 private:
  const ConvKernels& kernels_;
  const Convolution& convolution_;
  size_t first_pixel_;
};

}  // namespace

Direct::Direct(const Filters& filters, const ConvLimits& limits, const InstructionSet& set)
    : kernels_(ConvKernelsFor(set)),
      encoding_(Float32Rows(set)),
      limits_{limits.pixels, limits.worker_bytes},
      K_(filters.area * filters.channels),
      padded_K_(RoundUp(K_, kKStep)),
      row_floats_(RoundUp(K_, kLineFloats) | kLineFloats),
      weights_(RoundUp(filters.out_channels, kPanelColumns) * padded_K_),
      matrix_(Matrix::OfFloats(encoding_, weights_.data(), K_, filters.out_channels)) {
  const size_t shared_bytes = limits.pixels * row_floats_ * sizeof(float);
  if (limits.worker_bytes < MinWorkerBytes(limits.pixels) || limits.shared_bytes < shared_bytes) {
    Fail("the workspaces do not hold a tile of " + std::to_string(limits.pixels) + " pixels");
  }
  for (size_t column = 0; column < filters.out_channels; ++column) {
    float* to = weights_.data() + column / kPanelColumns * kPanelColumns * padded_K_ +
                column % kPanelColumns;
    for (size_t channel = 0; channel < filters.channels; ++channel) {
      for (size_t tap = 0; tap < filters.area; ++tap) {
        to[(tap * filters.channels + channel) * kPanelColumns] = filters.At(column, channel, tap);
      }
    }
  }
}

void Direct::Run(Context& context, const Convolution& convolution) const {
  const bool is_in_place = IsInPlace(convolution);
  const size_t row_bytes = is_in_place ? 0 : row_floats_ * sizeof(float);
  const size_t weights = matrix_.Panels() * kPanelColumns * padded_K_;
  const GemmShape gemm_shape{convolution.Pixels(), row_bytes, weights, weights * sizeof(float), K_};
  GemmDriver(context, encoding_, limits_, gemm_shape).ForEachBlock([&](RowBlock& block) {
    const size_t first = block.first_row();
    const ImageSlice& image = convolution.images[0];
    const ToPixels epilogue(kernels_, convolution, first);
    const Job job{&matrix_, 1, 0, matrix_.Panels(), &epilogue};
    if (is_in_place) {
      const float* pixels = image.data + first * image.pixel_stride;
      return block.Multiply(Rows::Plain(encoding_, pixels, image.pixel_stride), K_, &job, 1);
    }
    float* rows = block.Take(row_bytes);
    block.ForEachRows(CeilDiv(K_, 2), [&](size_t begin, size_t end) {
      Im2Col(convolution, first + begin, first + end, rows + begin * row_floats_);
    });
    block.Multiply(Rows::Plain(encoding_, rows, row_floats_), K_, &job, 1);
  });
}

void Direct::RunRectangle(const Convolution& convolution, const Rectangle& part,
                          float* scratch) const {
  const size_t pixels = part.height * part.width;
  float* rows = scratch + pixels * kPanelColumns;
  for (size_t line = 0; line < part.height; ++line) {
    const size_t first = part.first_pixel + line * convolution.window.x.output;
    Im2Col(convolution, first, first + part.width, rows + line * part.width * row_floats_);
  }
  Product product = {};
  product.k_count = padded_K_;
  product.rows = rows;
  product.row_count = pixels;
  product.row_stride = row_floats_ * sizeof(float);
  product.chunk_stride = sizeof(FloatChunk);
  product.sums = scratch;
  for (size_t panel = part.first_panel; panel < part.end_panel; ++panel) {
    product.panel = matrix_.PanelAt(panel);
    product.columns = matrix_.Columns(panel);
    product.next_read = matrix_.AddressOf(panel + 1, 0);
    matrix_.multiply(product);
    PixelEpilogue pixel_epilogue = convolution.EpilogueAt(
        {scratch, kPanelColumns, part.width * kPanelColumns}, part.first_pixel, part.width,
        panel * kPanelColumns, product.columns);
    pixel_epilogue.lines = part.height;
    kernels_.finish(convolution.activation, pixel_epilogue);
  }
}

// Whether the input's pixels can serve as the rows of the product without a copy, as in most 1x1
// convolutions.
bool Direct::IsInPlace(const Convolution& convolution) const {
  const ImageSlice& image = convolution.images[0];
  for (const Axis& axis : {convolution.window.y, convolution.window.x}) {
    if (axis.kernel > 1 || axis.stride > 1 || axis.input != axis.output) return false;
  }
  return convolution.image_count == 1 && image.upsampling == 1 && !convolution.gate &&
         K_ == padded_K_ && !Rows::Collide(image.pixel_stride);
}

// Copies the windows of the output's pixels [begin, end) into rows.
void Direct::Im2Col(const Convolution& convolution, size_t begin, size_t end, float* rows) const {
  convolution.window.ForEachRun(begin, end, [&](const PixelRun& run) {
    Im2ColRun(convolution, run, rows + (run.pixel - begin) * row_floats_);
  });
}

void Direct::Im2ColRun(const Convolution& convolution, const PixelRun& run, float* rows) const {
  const Axis &y = convolution.window.y, &x = convolution.window.x;
  const bool is_whole = run.rows.count() == y.kernel && run.columns.count() == x.kernel;
  if (const size_t start = is_whole ? K_ : 0; start < padded_K_) {
    // Zeroing a whole step of K is cheaper than zeroing a part of one.
    const size_t step = start / kKStep * kKStep;
    kernels_.copy({nullptr, 0, rows + step, row_floats_, padded_K_ - step, run.count});
  }
  const float* gate =
      convolution.gate + (convolution.gate ? run.batch * convolution.gate_stride : 0);
  for (size_t i = 0, channel = 0; i < convolution.image_count; ++i) {
    const ImageSlice& image = convolution.images[i];
    // In a dense image the taps of a window's row are adjacent, so one copy takes them all.
    const bool is_dense = image.pixel_stride == convolution.channels &&
                          image.channels == convolution.channels && image.upsampling == 1 &&
                          x.dilation == 1 && !gate;
    const size_t taps = is_dense ? run.columns.count() : 1;
    const size_t pixels = image.upsampling == 1 ? run.count : 1;
    for (size_t row = run.rows.begin; row < run.rows.end; ++row) {
      for (size_t column = run.columns.begin; column < run.columns.end; column += taps) {
        float* to = rows + (row * x.kernel + column) * convolution.channels + channel;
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

std::unique_ptr<Convolver> MakeDirect(const Filters& filters, const ConvLimits& limits,
                                      const InstructionSet& set) {
  return std::make_unique<Direct>(filters, limits, set);
}

}  // namespace glufuse
