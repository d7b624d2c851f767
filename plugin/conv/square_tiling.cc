#include "conv/tilings.h"

namespace glufuse {
namespace {

// Every window of a tile holds one of the patch's two middle lines. If that is padding, the window
// also holds the image's nearest line, unless the padding is wide enough for a whole window.
size_t MiddleLine(const Axis& axis, size_t first, size_t which) {
  const size_t middle = kFilterSide - 1 + which;
  if (std::max(axis.before, axis.after) >= kFilterSide || axis.input == 0) return middle;
  return std::clamp(first + middle, axis.before, axis.before + axis.input - 1) - first;
}

}  // namespace

bool SquareTiling::Suits(const Window& window) {
  const auto suits = [](const Axis& axis) {
    return axis.kernel == kFilterSide && axis.stride == 1 && axis.dilation == 1;
  };
  return suits(window.y) && suits(window.x);
}

SquareTiling::SquareTiling(const Convolution& problem, const Filters& weights,
                           const ConvKernels& table, const float* zeros)
    : Tiling(problem, weights, table), zeros_(zeros) {
  point_rows = kPatchSide;
  tile_pixels = kTileSide * kTileSide;
  K = filters.channels;
  down = CeilDiv(convolution.window.y.output, kTileSide);
  across = CeilDiv(convolution.window.x.output, kTileSide);
}

void SquareTiling::List(size_t first, size_t count, Tile* tiles) const {
  const auto start = [](size_t index) { return index * kTileSide; };
  ListWith(first, count, tiles, start, start);
}

Rectangle SquareTiling::PixelsOf(const Tile& tile) const {
  const Window& window = convolution.window;
  return {FirstPixel(tile), std::min(kTileSide, window.x.output - tile.left),
          std::min(kTileSide, window.y.output - tile.top)};
}

void SquareTiling::TransformInput(const Tile* tiles, size_t count, const OutlierGuard& guard,
                                  TilePoints points, Magnitudes* largest) const {
  for (size_t i = 0; i < count; ++i, points.data += points.tile_stride)
    TransformPatch(tiles[i], guard, points.data, points.point_stride, largest[i]);
}

void SquareTiling::TransformPatch(const Tile& tile, const OutlierGuard& guard, float* points,
                                  size_t stride, Magnitudes& largest) const {
  const Window& window = convolution.window;
  PatchPixels patch;
  for (size_t i = 0; i < kMiddlePixels; ++i) {
    patch.middle[i] =
        MiddleLine(window.y, tile.top, i / 2) * kPatchSide + MiddleLine(window.x, tile.left, i % 2);
  }
  size_t channel = 0;
  // A copy of the slice stays in registers across the stores.
  for (ImageSlice image : convolution.images) {
    for (size_t row = 0; row < kPatchSide; ++row) {
      for (size_t column = 0; column < kPatchSide; ++column) {
        const size_t y = tile.top + row - window.y.before, x = tile.left + column - window.x.before;
        const bool is_inside = y < window.y.input && x < window.x.input;
        patch.pixels[row * kPatchSide + column] = is_inside ? image.At(tile.batch, y, x) : zeros_;
      }
    }
    patch.channels = image.channels;
    guard.SetWeights(channel, patch);
    kernels.winograd_input(patch, points + channel, stride, largest);
    channel += image.channels;
  }
}

void SquareTiling::TransformFilters(size_t panel, size_t row, size_t k, size_t count, float* points,
                                    size_t stride) const {
  const float* taps[kFilterSide * kFilterSide];
  for (size_t tap = 0; tap < std::size(taps); ++tap) taps[tap] = filters.At(panel, tap, k);
  kernels.winograd_filters(taps, row, count * kPanelColumns, points, stride);
}

void SquareTiling::TransformOutput(const float* sums, size_t stride, size_t columns, size_t tiles,
                                   float* pixels) const {
  for (size_t i = 0; i < tiles; ++i) {
    kernels.winograd_output(sums + i * kPanelColumns, stride, columns,
                            pixels + i * tile_pixels * kPanelColumns);
  }
}

const float* SquareTiling::TapAt(size_t panel, size_t k, size_t tap) const {
  return tap < filters.area ? filters.At(panel, tap, k) : nullptr;
}

}  // namespace glufuse
