#include "conv/direct.h"

namespace glufuse {
namespace {

class ToPixels final : public Epilogue {
 public:
  ToPixels(const ConvKernels& kernels, const Convolution& convolution, size_t first_pixel)
      : kernels_(kernels), convolution_(convolution), first_pixel_(first_pixel) {}

  // Pixels are written in order, so the processor fetches their lines by itself.
  void Claim(const Patch&) const override {}

  void Finish(const Patch& patch, float* sums, const float*) const override {
    const size_t channel = patch.panel * kPanelColumns;
    const size_t channels = std::min(kPanelColumns, convolution_.width - channel);
    kernels_.finish(convolution_.bend,
                    convolution_.FinishingAt({sums, kPanelColumns}, first_pixel_ + patch.row,
                                             patch.rows, channel, channels));
  }

 private:
  const ConvKernels& kernels_;
  const Convolution& convolution_;
  size_t first_pixel_;
};

}  // namespace

Direct::Direct(const Filters& filters, const ConvLimits& limits, const InstructionSet& set)
    : kernels_(*set.conv),
      method_(set),
      limits_{limits.pixels, limits.worker_bytes},
      depth_(filters.area * filters.channels),
      padded_depth_(RoundUp(depth_, kDepthStep)),
      row_floats_(RoundUp(depth_, kLineFloats) | kLineFloats),
      weights_(RoundUp(filters.width, kPanelColumns) * padded_depth_),
      matrix_(Matrix::OfFloats(method_, weights_.data(), depth_, filters.width)) {
  const size_t shared_bytes = limits.pixels * row_floats_ * sizeof(float);
  if (limits.worker_bytes < LeastWorkerBytes(limits.pixels) || limits.shared_bytes < shared_bytes) {
    Fail("the workspaces do not hold a tile of " + std::to_string(limits.pixels) + " pixels");
  }
  for (size_t column = 0; column < filters.width; ++column) {
    float* to = weights_.data() + column / kPanelColumns * kPanelColumns * padded_depth_ +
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
  const size_t weights = matrix_.Panels() * kPanelColumns * padded_depth_;
  const Demand demand{convolution.Pixels(), row_bytes, weights, weights * sizeof(float), depth_};
  Driver(context, method_, limits_, demand).ForEachBlock([&](Block& block) {
    const size_t first = block.first_row();
    const Piece& piece = convolution.pieces[0];
    const ToPixels epilogue(kernels_, convolution, first);
    const Job job{&matrix_, 1, 0, matrix_.Panels(), &epilogue};
    if (is_in_place) {
      const float* pixels = piece.data + first * piece.pixel_stride;
      return block.Multiply(Rows::Plain(method_, pixels, piece.pixel_stride), depth_, &job, 1);
    }
    float* rows = block.Take(row_bytes);
    block.ForEachRows(CeilDiv(depth_, 2), [&](size_t begin, size_t end) {
      Gather(convolution, first + begin, first + end, rows + begin * row_floats_);
    });
    block.Multiply(Rows::Plain(method_, rows, row_floats_), depth_, &job, 1);
  });
}

void Direct::RunRectangle(const Convolution& convolution, const Rectangle& part,
                          float* scratch) const {
  const size_t pixels = part.height * part.width;
  float* rows = scratch + pixels * kPanelColumns;
  for (size_t line = 0; line < part.height; ++line) {
    const size_t first = part.first_pixel + line * convolution.window.x.output;
    Gather(convolution, first, first + part.width, rows + line * part.width * row_floats_);
  }
  Product product = {};
  product.depth = padded_depth_;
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
    Finishing finishing = convolution.FinishingAt(
        {scratch, kPanelColumns, part.width * kPanelColumns}, part.first_pixel, part.width,
        panel * kPanelColumns, product.columns);
    finishing.lines = part.height;
    kernels_.finish(convolution.bend, finishing);
  }
}

// Whether the input's pixels are the rows.
bool Direct::IsInPlace(const Convolution& convolution) const {
  const Piece& piece = convolution.pieces[0];
  for (const Axis& axis : {convolution.window.y, convolution.window.x}) {
    if (axis.kernel > 1 || axis.stride > 1 || axis.input != axis.output) return false;
  }
  return convolution.piece_count == 1 && piece.upsampling == 1 && !convolution.gate &&
         depth_ == padded_depth_ && !Rows::Collide(piece.pixel_stride);
}

// The windows of the output's pixels [begin, end).
void Direct::Gather(const Convolution& convolution, size_t begin, size_t end, float* rows) const {
  convolution.window.ForEachRun(begin, end, [&](const Stretch& run) {
    GatherRun(convolution, run, rows + (run.pixel - begin) * row_floats_);
  });
}

void Direct::GatherRun(const Convolution& convolution, const Stretch& run, float* rows) const {
  const Axis &y = convolution.window.y, &x = convolution.window.x;
  const bool is_whole = run.rows.count() == y.kernel && run.columns.count() == x.kernel;
  if (const size_t start = is_whole ? depth_ : 0; start < padded_depth_) {
    // A whole step is cheaper than a part of one.
    const size_t step = start / kDepthStep * kDepthStep;
    kernels_.copy({nullptr, 0, rows + step, row_floats_, padded_depth_ - step, run.count});
  }
  const float* gate =
      convolution.gate + (convolution.gate ? run.batch * convolution.gate_stride : 0);
  for (size_t i = 0, channel = 0; i < convolution.piece_count; ++i) {
    const Piece& piece = convolution.pieces[i];
    // Then the taps of a row lie as they are needed.
    const bool is_dense = piece.pixel_stride == convolution.channels &&
                          piece.channels == convolution.channels && piece.upsampling == 1 &&
                          x.dilation == 1 && !gate;
    const size_t taps = is_dense ? run.columns.count() : 1;
    const size_t pixels = piece.upsampling == 1 ? run.count : 1;
    for (size_t row = run.rows.begin; row < run.rows.end; ++row) {
      for (size_t column = run.columns.begin; column < run.columns.end; column += taps) {
        float* to = rows + (row * x.kernel + column) * convolution.channels + channel;
        for (size_t done = 0; done < run.count; done += pixels) {
          const float* from =
              piece.At(run.batch, y.Position(run.y, row), x.Position(run.x + done, column));
          kernels_.copy({from, x.stride * piece.pixel_stride, to + done * row_floats_, row_floats_,
                         taps * piece.channels, pixels, gate ? gate + channel : nullptr});
        }
      }
    }
    channel += piece.channels;
  }
}

std::unique_ptr<Convolver> MakeDirect(const Filters& filters, const ConvLimits& limits,
                                      const InstructionSet& set) {
  return std::make_unique<Direct>(filters, limits, set);
}

}  // namespace glufuse
