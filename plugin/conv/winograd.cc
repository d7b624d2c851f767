// A tile is 4x4 pixels of the output, and its patch the 6x6 of the input that they read. Each
// patch becomes 36 points, and each point has a matrix product of its own over the channels.
#include <mutex>

#include "conv/convolvers.h"
#include "host/workers.h"

namespace glufuse {
namespace {

constexpr size_t kFilterSide = 3;
// It keeps the 36 points, and a product's rows, out of each other's cache sets.
constexpr size_t kSkew = kCacheLine / sizeof(float);
constexpr size_t kWantedTasks = 8;
// Up to this many pixels wait for their weights, of which this method has four times as many.
// passes/glufuse/tiling/conv.py has the same number.
constexpr size_t kFewPixels = 25;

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
        zeros_(filters.channels) {
    if (most_tiles_ == 0 || ScratchBytes(most_tiles_) > limits.worker_bytes) {
      Fail("the workspace does not hold a tile of " + std::to_string(limits.pixels) + " pixels");
    }
    Transform(filters);
  }

  void Run(Context& context, const Convolution& convolution) const override {
    if (convolution.Pixels() <= kFewPixels) return Direct().Run(context, convolution);
    const Window& window = convolution.window;
    const size_t tiles = convolution.batches * CeilDiv(window.y.output, kTileSide) *
                         CeilDiv(window.x.output, kTileSide);
    const bool is_parallel = tiles * panels_ * kPatchPoints * MatrixFloats() >= kLeastParallelWork;
    const size_t block = BlockOf(tiles), blocks = CeilDiv(tiles, block);
    // Each range of panels transforms the patches again, so there are no more than threads need.
    const size_t range = is_parallel ? CeilDiv(panels_, CeilDiv(kWantedTasks, blocks)) : panels_;
    const size_t ranges = CeilDiv(panels_, range), items = blocks * ranges;
    WorkerScratch workers(context, ScratchBytes(block));
    const size_t grain = is_parallel ? CeilDiv(items, kMostTasks) : items;
    ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
      workers.With([&](float* scratch) {
        for (size_t item = begin; item < end; ++item) {
          const size_t first = item / ranges * block, count = std::min(block, tiles - first);
          const size_t first_panel = item % ranges * range;
          float* sums = scratch + count * TileFloats();
          Spread(convolution, first, count, scratch);
          for (size_t i = first_panel; i < std::min(panels_, first_panel + range); ++i) {
            Multiply(convolution, i, count, scratch, sums);
            Collect(convolution, first, count, i, sums);
          }
        }
      });
    });
  }

 private:
  // Made on demand, since few models meet such images.
  const Convolver& Direct() const {
    const std::lock_guard lock(mutex_);
    if (!direct_) direct_ = MakeDirect(filters_, direct_limits_, set_);
    return *direct_;
  }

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

  // Calls body(index, batch, y, x) with each tile's first pixel.
  template <class Body>
  static void ForEachTile(const Window& window, size_t first, size_t count, Body body) {
    const size_t across = CeilDiv(window.x.output, kTileSide);
    const size_t down = CeilDiv(window.y.output, kTileSide);
    size_t column = first % across, row = first / across % down, batch = first / across / down;
    for (size_t index = 0; index < count; ++index) {
      body(index, batch, row * kTileSide, column * kTileSide);
      if (++column == across) column = 0, ++row;
      if (row == down) row = 0, ++batch;
    }
  }

  // The points lie as [tile][point][channel].
  void Spread(const Convolution& convolution, size_t first, size_t count, float* points) const {
    const Window& window = convolution.window;
    ForEachTile(window, first, count, [&](size_t index, size_t batch, size_t top, size_t left) {
      float* to = points + index * TileFloats();
      if (convolution.channels < depth_) {
        set_.conv->copy({nullptr, 0, to + depth_ - kDepthStep, depth_, kDepthStep, kPatchPoints});
      }
      for (size_t i = 0; i < convolution.piece_count; ++i) {
        const Piece piece = convolution.pieces[i];
        const float* pixels[kPatchPoints];
        for (size_t row = 0; row < kPatchSide; ++row) {
          for (size_t column = 0; column < kPatchSide; ++column) {
            const size_t y = top + row - window.y.before, x = left + column - window.x.before;
            const bool is_inside = y < window.y.input && x < window.x.input;
            pixels[row * kPatchSide + column] = is_inside ? piece.At(batch, y, x) : zeros_.data();
          }
        }
        set_.conv->to_points(pixels, piece.channels, to, depth_);
        to += piece.channels;
      }
    });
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

  void Collect(const Convolution& convolution, size_t first, size_t count, size_t panel,
               const float* sums) const {
    const Axis &y = convolution.window.y, &x = convolution.window.x;
    const size_t channel = panel * kPanelColumns;
    const size_t channels = std::min(kPanelColumns, convolution.width - channel);
    const auto collect = [&](size_t index, size_t batch, size_t top, size_t left) {
      alignas(kCacheLine) float pixels[kTileSide * kTileSide * kPanelColumns];
      set_.conv->to_pixels(sums + index * kPanelColumns, PointFloats(count), channels, pixels);
      Finishing finishing =
          convolution.FinishingAt({pixels, kPanelColumns, kTileSide * kPanelColumns},
                                  (batch * y.output + top) * x.output + left,
                                  std::min(kTileSide, x.output - left), channel, channels);
      finishing.lines = std::min(kTileSide, y.output - top);
      set_.conv->finish(convolution.bend, finishing);
    };
    ForEachTile(convolution.window, first, count, collect);
  }

  const InstructionSet& set_;
  Filters filters_;
  ConvLimits direct_limits_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Convolver> direct_;
  size_t depth_, panels_, most_tiles_;
  AlignedFloats weights_;  // [panel][point][channel][column]
  AlignedFloats zeros_;    // a pixel of the padding
};

}  // namespace

std::unique_ptr<Convolver> MakeWinograd(const Filters& filters, const ConvLimits& limits,
                                        const InstructionSet& set) {
  return std::make_unique<Winograd>(filters, limits, set);
}

}  // namespace glufuse
