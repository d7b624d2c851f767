// A tile is 4x4 pixels of the output, and its patch the 6x6 of the input that they read. Each
// patch becomes 36 points, and each point has a matrix product of its own over the channels.
//
// The points mix all of a patch's pixels, so a NaN or the rounding error of a huge value would
// reach results whose windows do not hold it. Such a tile is computed directly instead.
#include <mutex>

#include "conv/direct.h"
#include "conv/outlier_guard.h"
#include "host/workers.h"

namespace glufuse {
namespace {

// It keeps the 36 points, and a product's rows, out of each other's cache sets.
constexpr size_t kSkew = kCacheLine / sizeof(float);
constexpr size_t kWantedTasks = 8;
// Up to this many pixels wait for their weights, of which this method has four times as many.
// passes/glufuse/tiling/conv.py has the same number.
constexpr size_t kFewPixels = 25;
constexpr size_t kMaxBlockTiles = 64;

// Its first pixel in the output.
struct Tile {
  size_t batch, top, left;
};

// What tap `tap` of a filter's line gives to a point.
double Share(size_t point, size_t tap) {
  if (point == kPatchSide - 1) return tap == kFilterSide - 1;
  constexpr double kPoints[] = {0, kNear, -kNear, kFar, -kFar};
  const double own = kPoints[point];
  double share = tap == 0 ? 1 : tap == 1 ? own : own * own;
  for (const double other : kPoints) share /= other == own ? 1 : own - other;
  return share;
}

class Winograd final : public Convolver {
 public:
  Winograd(const Filters& filters, const ConvLimits& limits, const InstructionSet& set)
      : set_(set),
        filters_(filters),
        direct_limits_{kFewPixels, limits.worker_bytes, limits.shared_bytes},
        depth_(RoundUp(filters.channels, kDepthStep)),
        panels_(CeilDiv(filters.width, kPanelColumns)),
        most_tiles_(limits.pixels / (kTileSide * kTileSide)),
        weights_(panels_ * kPatchPoints * MatrixFloats()),
        zeros_(filters.channels),
        guard_(filters) {
    if (most_tiles_ == 0 || ScratchBytes(most_tiles_) > limits.worker_bytes) {
      Fail("the workspace does not hold a tile of " + std::to_string(limits.pixels) + " pixels");
    }
    most_tiles_ = std::min(most_tiles_, kMaxBlockTiles);
    Transform(filters);
  }

  void Run(Context& context, const Convolution& convolution) const override {
    if (convolution.Pixels() <= kFewPixels) return DirectMethod().Run(context, convolution);
    const Window& window = convolution.window;
    const size_t tiles = convolution.batches * CeilDiv(window.y.output, kTileSide) *
                         CeilDiv(window.x.output, kTileSide);
    const bool is_parallel = tiles * panels_ * kPatchPoints * MatrixFloats() >= kLeastParallelWork;
    const size_t block = BlockOf(tiles), blocks = CeilDiv(tiles, block);
    // Each range of panels transforms the patches again, so there are no more than threads need.
    const size_t range = is_parallel ? CeilDiv(panels_, CeilDiv(kWantedTasks, blocks)) : panels_;
    const size_t ranges = CeilDiv(panels_, range), items = blocks * ranges;
    WorkerScratch workers(context, ScratchBytes(std::max(block, DirectLines())));
    const size_t grain = is_parallel ? CeilDiv(items, kMostTasks) : items;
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
    Tile even[kMaxBlockTiles], uneven[kMaxBlockTiles];
    size_t evens = 0, unevens = 0;
    ForEachTile(convolution.window, first, count, [&](const Tile& tile) {
      if (Spread(convolution, tile, scratch + evens * TileFloats())) {
        even[evens++] = tile;
      } else {
        uneven[unevens++] = tile;
      }
    });
    float* sums = scratch + evens * TileFloats();
    for (size_t panel = first_panel; evens && panel < end_panel; ++panel) {
      Multiply(convolution, panel, evens, scratch, sums);
      for (size_t i = 0; i < evens; ++i) {
        Collect(convolution, even[i], panel, sums + i * kPanelColumns, PointFloats(evens));
      }
    }
    const size_t lines = DirectLines(), side = convolution.window.x.output;
    for (size_t i = 0; i < unevens; ++i) {
      const Rectangle whole = RectangleOf(convolution.window, uneven[i]);
      for (size_t line = 0; line < whole.height; line += lines) {
        const Rectangle part{whole.first_pixel + line * side, std::min(lines, whole.height - line),
                             whole.width, first_panel, end_panel};
        DirectMethod().RunRectangle(convolution, part, scratch);
      }
    }
  }

  // Made on demand, since most models never need it.
  const Direct& DirectMethod() const {
    const std::lock_guard lock(mutex_);
    if (!direct_) direct_.emplace(filters_, direct_limits_, set_);
    return *direct_;
  }

  // How many of a tile's lines are computed directly at once. A line's four windows and their sums
  // fit the scratch of one tile.
  size_t DirectLines() const { return std::min(kTileSide, most_tiles_); }

  size_t MatrixFloats() const { return depth_ * kPanelColumns; }
  size_t TileFloats() const { return kPatchPoints * depth_ + kSkew; }
  static size_t PointFloats(size_t tiles) { return tiles * kPanelColumns + kSkew; }
  // passes/glufuse/tiling/conv.py has the same formula.
  size_t ScratchBytes(size_t tiles) const {
    return sizeof(float) * (tiles * TileFloats() + kPatchPoints * PointFloats(tiles));
  }

  // Each block reads all the weights, so a few tiles stay together.
  size_t BlockOf(size_t tiles) const {
    if (tiles <= most_tiles_) return tiles;
    const size_t step = set_.floats->tile_rows;
    const size_t wanted = RoundUp(std::max<size_t>(tiles / (2 * kWantedTasks), 12), step);
    return std::min(wanted, most_tiles_ < step ? most_tiles_ : most_tiles_ / step * step);
  }

  void Transform(const Filters& filters) {
    double shares[kPatchSide][kFilterSide];
    for (size_t i = 0; i < kPatchSide * kFilterSide; ++i) {
      shares[i / kFilterSide][i % kFilterSide] = Share(i / kFilterSide, i % kFilterSide);
    }
    // A panel's columns at a time, so that the loops are vectors and the stores fill cache lines.
    using Columns = double[kPanelColumns];
    const auto spread = [&](size_t point, const Columns* line, size_t stride, auto* to) {
      const double a = shares[point][0], b = shares[point][1], c = shares[point][2];
      for (size_t i = 0; i < kPanelColumns; ++i) {
        to[i] = a * line[0][i] + b * line[stride][i] + c * line[2 * stride][i];
      }
    };
    for (size_t panel = 0; panel < panels_; ++panel) {
      const size_t first = panel * kPanelColumns;
      Columns taps[kFilterSide * kFilterSide] = {}, line[kFilterSide];
      for (size_t channel = 0; channel < filters.channels; ++channel) {
        for (size_t i = 0; i < std::min(kPanelColumns, filters.width - first); ++i) {
          for (size_t tap = 0; tap < std::size(taps); ++tap) {
            taps[tap][i] = filters.At(first + i, channel, tap);
          }
        }
        float* to =
            weights_.data() + panel * kPatchPoints * MatrixFloats() + channel * kPanelColumns;
        for (size_t y = 0; y < kPatchSide; ++y) {
          for (size_t x = 0; x < kFilterSide; ++x) spread(y, taps + x, kFilterSide, line[x]);
          for (size_t x = 0; x < kPatchSide; ++x, to += MatrixFloats()) spread(x, line, 1, to);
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

  // Writes a tile's points as [point][channel]. Returns whether its patch is even enough for them.
  bool Spread(const Convolution& convolution, const Tile& tile, float* points) const {
    const Window& window = convolution.window;
    if (convolution.channels < depth_) {
      set_.conv->copy({nullptr, 0, points + depth_ - kDepthStep, depth_, kDepthStep, kPatchPoints});
    }
    PatchPixels patch;
    OutlierGuard::FindMiddle(window, tile.top, tile.left, patch);
    Magnitudes largest = {};
    for (size_t i = 0, channel = 0; i < convolution.piece_count; ++i) {
      const Piece piece = convolution.pieces[i];
      for (size_t row = 0; row < kPatchSide; ++row) {
        for (size_t column = 0; column < kPatchSide; ++column) {
          const size_t y = tile.top + row - window.y.before,
                       x = tile.left + column - window.x.before;
          const bool is_inside = y < window.y.input && x < window.x.input;
          patch.pixels[row * kPatchSide + column] =
              is_inside ? piece.At(tile.batch, y, x) : zeros_.data();
        }
      }
      patch.channels = piece.channels;
      guard_.Weigh(channel, patch);
      set_.conv->to_points(patch, points + channel, depth_, largest);
      channel += piece.channels;
    }
    return guard_.Allows(largest);
  }

  // The sums lie as [point][tile][column].
  void Multiply(const Convolution& convolution, size_t panel, size_t tiles, const float* points,
                float* sums) const {
    Product product = {};
    product.panel.type = Type::kFloat32;
    product.columns = std::min(kPanelColumns, convolution.width - panel * kPanelColumns);
    product.depth = depth_;
    product.row_count = tiles;
    product.row_stride = TileFloats() * sizeof(float);
    product.chunk_stride = sizeof(FloatChunk);
    for (size_t point = 0; point < kPatchPoints; ++point) {
      const float* weights = weights_.data() + (panel * kPatchPoints + point) * MatrixFloats();
      product.panel.weights = weights;
      product.next_read = reinterpret_cast<uintptr_t>(weights + MatrixFloats());
      product.rows = points + point * depth_;
      product.sums = sums + point * PointFloats(tiles);
      set_.floats->dense.multiply(product);
    }
  }

  void Collect(const Convolution& convolution, const Tile& tile, size_t panel, const float* sums,
               size_t point_stride) const {
    const size_t channel = panel * kPanelColumns;
    const size_t channels = std::min(kPanelColumns, convolution.width - channel);
    alignas(kCacheLine) float pixels[kTileSide * kTileSide * kPanelColumns];
    set_.conv->to_pixels(sums, point_stride, channels, pixels);
    const Rectangle part = RectangleOf(convolution.window, tile);
    Finishing finishing =
        convolution.FinishingAt({pixels, kPanelColumns, kTileSide * kPanelColumns},
                                part.first_pixel, part.width, channel, channels);
    finishing.lines = part.height;
    set_.conv->finish(convolution.bend, finishing);
  }

  const InstructionSet& set_;
  Filters filters_;
  ConvLimits direct_limits_;
  mutable std::mutex mutex_;
  mutable std::optional<Direct> direct_;
  size_t depth_, panels_, most_tiles_;
  AlignedFloats weights_;  // [panel][point][channel][column]
  AlignedFloats zeros_;    // a pixel of the padding
  OutlierGuard guard_;
};

}  // namespace

std::unique_ptr<Convolver> MakeWinograd(const Filters& filters, const ConvLimits& limits,
                                        const InstructionSet& set) {
  return std::make_unique<Winograd>(filters, limits, set);
}

}  // namespace glufuse
