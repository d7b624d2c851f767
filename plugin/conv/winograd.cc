// Winograd's F(4x4, 3x3). A tile is 4x4 pixels of the output, and its patch is the 6x6 input pixels
// that they read. The input transform turns each patch into 36 points, and each point has a matrix
// product of its own over the channels.
//
// The points mix all of a patch's pixels, so a NaN or the rounding error of a huge value would
// reach results whose windows do not hold it. Such a tile is computed directly instead.
#include <mutex>

#include "conv/direct.h"
#include "conv/outlier_guard.h"
#include "host/workers.h"

namespace glufuse {
namespace {

// One cache line of padding keeps the 36 points, and the rows of a product, out of each other's
// cache sets.
constexpr size_t kSkew = kCacheLine / sizeof(float);
constexpr size_t kWantedTasks = 8;

// A tile, given by its first pixel in the output.
struct Tile {
  size_t batch, top, left;
};

// An entry of the filter transform: the factor by which tap `tap` of a filter's line enters a
// point.
double FilterFactor(size_t point, size_t tap) {
  if (point == kPatchSide - 1) return tap == kFilterSide - 1;
  constexpr double kPoints[] = {0, kNear, -kNear, kFar, -kFar};
  const double own = kPoints[point];
  double factor = tap == 0 ? 1 : tap == 1 ? own : own * own;
  for (const double other : kPoints) factor /= other == own ? 1 : own - other;
  return factor;
}

class Winograd final : public Convolver {
 public:
  Winograd(const Filters& filters, const ConvLimits& limits, const InstructionSet& set)
      : set_(set),
        kernels_(ConvKernelsFor(set)),
        filters_(filters),
        direct_limits_{kFewPixels, limits.worker_bytes, limits.shared_bytes},
        K_(RoundUp(filters.channels, kKStep)),
        panels_(CeilDiv(filters.out_channels, kPanelColumns)),
        max_tiles_(limits.pixels / (kTileSide * kTileSide)),
        weights_(panels_ * kPatchPoints * MatrixFloats()),
        zeros_(filters.channels),
        guard_(filters) {
    if (max_tiles_ == 0 || ScratchBytes(max_tiles_) > limits.worker_bytes) {
      Fail("the workspace does not hold a tile of " + std::to_string(limits.pixels) + " pixels");
    }
    max_tiles_ = std::min(max_tiles_, kMaxBlockTiles);
    TransformFilters(filters);
  }

  void Run(Context& context, const Convolution& convolution) const override {
    if (convolution.Pixels() <= kFewPixels) return DirectMethod().Run(context, convolution);
    const Window& window = convolution.window;
    const size_t tiles = convolution.batches * CeilDiv(window.y.output, kTileSide) *
                         CeilDiv(window.x.output, kTileSide);
    const bool is_parallel = tiles * panels_ * kPatchPoints * MatrixFloats() >= kMinParallelWork;
    const size_t block = BlockOf(tiles), blocks = CeilDiv(tiles, block);
    // Each range of panels transforms the patches again, so there are only as many ranges as the
    // threads need.
    const size_t range = is_parallel ? CeilDiv(panels_, CeilDiv(kWantedTasks, blocks)) : panels_;
    const size_t ranges = CeilDiv(panels_, range), items = blocks * ranges;
    WorkerScratch workers(context, ScratchBytes(std::max(block, DirectLines())));
    const size_t grain = is_parallel ? CeilDiv(items, kMaxTasks) : items;
    ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
      workers.With([&](float* scratch) {
        for (size_t item = begin; item < end; ++item) {
          const size_t first = item / ranges * block, first_panel = item % ranges * range;
          RunBlock(convolution, first, std::min(block, tiles - first), first_panel,
                   std::min(panels_, first_panel + range), scratch);
        }
      });
    });
  }

 private:
  void RunBlock(const Convolution& convolution, size_t first, size_t count, size_t first_panel,
                size_t end_panel, float* scratch) const {
    Tile uniform[kMaxBlockTiles], outliers[kMaxBlockTiles];
    size_t uniform_count = 0, outlier_count = 0;
    ForEachTile(convolution.window, first, count, [&](const Tile& tile) {
      if (TransformInput(convolution, tile, scratch + uniform_count * TileFloats())) {
        uniform[uniform_count++] = tile;
      } else {
        outliers[outlier_count++] = tile;
      }
    });
    float* sums = scratch + uniform_count * TileFloats();
    for (size_t panel = first_panel; uniform_count && panel < end_panel; ++panel) {
      Multiply(convolution, panel, uniform_count, scratch, sums);
      for (size_t i = 0; i < uniform_count; ++i) {
        TransformOutput(convolution, uniform[i], panel, sums + i * kPanelColumns,
                        PointFloats(uniform_count));
      }
    }
    const size_t lines = DirectLines(), side = convolution.window.x.output;
    for (size_t i = 0; i < outlier_count; ++i) {
      const Rectangle whole = RectangleOf(convolution.window, outliers[i]);
      for (size_t line = 0; line < whole.height; line += lines) {
        const Rectangle part{whole.first_pixel + line * side, std::min(lines, whole.height - line),
                             whole.width, first_panel, end_panel};
        DirectMethod().RunRectangle(convolution, part, scratch);
      }
    }
  }

  // The direct method is created on demand, since most models never need it.
  const Direct& DirectMethod() const {
    const std::lock_guard lock(mutex_);
    if (!direct_) direct_.emplace(filters_, direct_limits_, set_);
    return *direct_;
  }

  // How many lines of a tile are computed directly at once. The four windows of a line and their
  // sums fit the scratch of one tile.
  size_t DirectLines() const { return std::min(kTileSide, max_tiles_); }

  size_t MatrixFloats() const { return K_ * kPanelColumns; }
  size_t TileFloats() const { return kPatchPoints * K_ + kSkew; }
  static size_t PointFloats(size_t tiles) { return tiles * kPanelColumns + kSkew; }
  // passes/glufuse/families/convolution/plan.py has the same formula.
  size_t ScratchBytes(size_t tiles) const {
    return sizeof(float) * (tiles * TileFloats() + kPatchPoints * PointFloats(tiles));
  }

  // Returns how many tiles make a block. Each block reads all the weights, so a small number of
  // tiles is not divided.
  size_t BlockOf(size_t tiles) const {
    if (tiles <= max_tiles_) return tiles;
    const size_t step = set_.floats->tile_rows;
    const size_t wanted = RoundUp(std::max<size_t>(tiles / (2 * kWantedTasks), 12), step);
    return std::min(wanted, max_tiles_ < step ? max_tiles_ : max_tiles_ / step * step);
  }

  void TransformFilters(const Filters& filters) {
    double factors[kPatchSide][kFilterSide];
    for (size_t i = 0; i < kPatchSide * kFilterSide; ++i) {
      factors[i / kFilterSide][i % kFilterSide] = FilterFactor(i / kFilterSide, i % kFilterSide);
    }
    // The columns of a panel are transformed together, so that the loops vectorize and the stores
    // fill whole cache lines.
    using Columns = double[kPanelColumns];
    const auto transform = [&](size_t point, const Columns* line, size_t stride, auto* to) {
      const double a = factors[point][0], b = factors[point][1], c = factors[point][2];
      for (size_t i = 0; i < kPanelColumns; ++i) {
        to[i] = a * line[0][i] + b * line[stride][i] + c * line[2 * stride][i];
      }
    };
    for (size_t panel = 0; panel < panels_; ++panel) {
      const size_t first = panel * kPanelColumns;
      Columns taps[kFilterSide * kFilterSide] = {}, line[kFilterSide];
      for (size_t channel = 0; channel < filters.channels; ++channel) {
        for (size_t i = 0; i < std::min(kPanelColumns, filters.out_channels - first); ++i) {
          for (size_t tap = 0; tap < std::size(taps); ++tap) {
            taps[tap][i] = filters.At(first + i, channel, tap);
          }
        }
        float* to =
            weights_.data() + panel * kPatchPoints * MatrixFloats() + channel * kPanelColumns;
        for (size_t y = 0; y < kPatchSide; ++y) {
          for (size_t x = 0; x < kFilterSide; ++x) transform(y, taps + x, kFilterSide, line[x]);
          for (size_t x = 0; x < kPatchSide; ++x, to += MatrixFloats()) transform(x, line, 1, to);
        }
      }
    }
  }

  template <class Body>
  static void ForEachTile(const Window& window, size_t first, size_t count, Body body) {
    const size_t across = CeilDiv(window.x.output, kTileSide);
    const size_t down = CeilDiv(window.y.output, kTileSide);
    size_t column = first % across, row = first / across % down, batch = first / across / down;
    for (size_t index = 0; index < count; ++index) {
      body(Tile{batch, row * kTileSide, column * kTileSide});
      if (++column == across) column = 0, ++row;
      if (row == down) row = 0, ++batch;
    }
  }

  Rectangle RectangleOf(const Window& window, const Tile& tile) const {
    const Axis &y = window.y, &x = window.x;
    return {(tile.batch * y.output + tile.top) * x.output + tile.left,
            std::min(kTileSide, y.output - tile.top), std::min(kTileSide, x.output - tile.left), 0,
            panels_};
  }

  // Writes a tile's points as [point][channel]. Returns whether the outlier guard allows Winograd's
  // method for its patch.
  bool TransformInput(const Convolution& convolution, const Tile& tile, float* points) const {
    const Window& window = convolution.window;
    if (convolution.channels < K_) {
      kernels_.copy({nullptr, 0, points + K_ - kKStep, K_, kKStep, kPatchPoints});
    }
    PatchPixels patch;
    OutlierGuard::FindMiddle(window, tile.top, tile.left, patch);
    Magnitudes largest = {};
    for (size_t i = 0, channel = 0; i < convolution.image_count; ++i) {
      const ImageSlice image = convolution.images[i];
      for (size_t row = 0; row < kPatchSide; ++row) {
        for (size_t column = 0; column < kPatchSide; ++column) {
          const size_t y = tile.top + row - window.y.before,
                       x = tile.left + column - window.x.before;
          const bool is_inside = y < window.y.input && x < window.x.input;
          patch.pixels[row * kPatchSide + column] =
              is_inside ? image.At(tile.batch, y, x) : zeros_.data();
        }
      }
      patch.channels = image.channels;
      guard_.SetWeights(channel, patch);
      kernels_.winograd_input(patch, points + channel, K_, largest);
      channel += image.channels;
    }
    return guard_.Allows(largest);
  }

  // The sums lie as [point][tile][column].
  void Multiply(const Convolution& convolution, size_t panel, size_t tiles, const float* points,
                float* sums) const {
    Product product = {};
    product.panel.type = Type::kFloat32;
    product.columns = std::min(kPanelColumns, convolution.out_channels - panel * kPanelColumns);
    product.k_count = K_;
    product.row_count = tiles;
    product.row_stride = TileFloats() * sizeof(float);
    product.chunk_stride = sizeof(FloatChunk);
    for (size_t point = 0; point < kPatchPoints; ++point) {
      const float* weights = weights_.data() + (panel * kPatchPoints + point) * MatrixFloats();
      product.panel.weights = weights;
      product.next_read = reinterpret_cast<uintptr_t>(weights + MatrixFloats());
      product.rows = points + point * K_;
      product.sums = sums + point * PointFloats(tiles);
      set_.floats->dense.multiply(product);
    }
  }

  void TransformOutput(const Convolution& convolution, const Tile& tile, size_t panel,
                       const float* sums, size_t point_stride) const {
    const size_t channel = panel * kPanelColumns;
    const size_t channels = std::min(kPanelColumns, convolution.out_channels - channel);
    alignas(kCacheLine) float pixels[kTileSide * kTileSide * kPanelColumns];
    kernels_.winograd_output(sums, point_stride, channels, pixels);
    const Rectangle part = RectangleOf(convolution.window, tile);
    PixelEpilogue pixel_epilogue =
        convolution.EpilogueAt({pixels, kPanelColumns, kTileSide * kPanelColumns}, part.first_pixel,
                               part.width, channel, channels);
    pixel_epilogue.lines = part.height;
    kernels_.finish(convolution.activation, pixel_epilogue);
  }

  const InstructionSet& set_;
  const ConvKernels& kernels_;
  Filters filters_;
  ConvLimits direct_limits_;
  mutable std::mutex mutex_;
  mutable std::optional<Direct> direct_;
  size_t K_, panels_, max_tiles_;
  AlignedFloats weights_;  // [panel][point][channel][column]
  AlignedFloats zeros_;    // One pixel of the padding.
  OutlierGuard guard_;
};

}  // namespace

std::unique_ptr<Convolver> MakeWinograd(const Filters& filters, const ConvLimits& limits,
                                        const InstructionSet& set) {
  return std::make_unique<Winograd>(filters, limits, set);
}

}  // namespace glufuse
