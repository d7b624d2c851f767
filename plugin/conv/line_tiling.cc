#include "conv/tilings.h"
#include "host/prefetch.h"

namespace glufuse {
namespace {

// The weights of the taps that fill up a filter's last group.
alignas(kCacheLine) constexpr float kNoWeights[kChunkK * kPanelColumns] = {};

}  // namespace

bool LineTiling::Suits(const Axis& along) {
  return along.stride == 1 && along.kernel >= kFilterSide &&
         along.kernel <= kMaxTapGroups * kFilterSide;
}

LineTiling::LineTiling(const Convolution& problem, const Filters& weights, const ConvKernels& table,
                       bool is_vertical)
    : Tiling(problem, weights, table),
      is_vertical_(is_vertical),
      along_(is_vertical ? convolution.window.y : convolution.window.x),
      other_(is_vertical ? convolution.window.x : convolution.window.y),
      lines_(other_.LiveTaps()),
      groups_(CeilDiv(along_.kernel, kFilterSide)) {
  K = lines_.count() * groups_ * filters.channels;
  // With a dilation of d, each stretch of 4d pixels has d tiles, which interleave.
  const size_t stretch = kTileSide * along_.dilation;
  down = other_.output;
  across = along_.output / stretch * along_.dilation +
           std::min(along_.dilation, along_.output % stretch);
  if (is_vertical) std::swap(down, across);
}

LineTiling LineTiling::OnlyRow(size_t row) const {
  LineTiling part = *this;
  part.first_row_ = row;
  part.down = 1;
  if (const Taps live = other_.TapsOf(row); live.count()) part.lines_ = live;
  part.K = part.lines_.count() * groups_ * filters.channels;
  return part;
}

void LineTiling::List(size_t first, size_t count, Tile* tiles) const {
  const auto line = [first_row = first_row_](size_t index) { return first_row + index; };
  const auto start = [dilation = along_.dilation](size_t index) {
    return index * kTileSide - (dilation > 1 ? index % dilation * (kTileSide - 1) : 0);
  };
  is_vertical_ ? ListWith(first, count, tiles, start, line)
               : ListWith(first, count, tiles, line, start);
}

// Returns how many pixels a tile has.
size_t LineTiling::CountAt(size_t start) const {
  const size_t left = along_.output - start;
  return left >= kTileSide * along_.dilation ? kTileSide : CeilDiv(left, along_.dilation);
}

Rectangle LineTiling::PixelsOf(const Tile& tile) const {
  const size_t step = along_.dilation * (is_vertical_ ? convolution.window.x.output : 1);
  return {FirstPixel(tile), CountAt(is_vertical_ ? tile.top : tile.left), 1, step};
}

TileRun LineTiling::RunOf(const Tile* tiles, size_t count) const {
  TileRun run = {PixelsOf(tiles[0]), 1};
  Rectangle& pixels = run.pixels;
  for (; pixels.step == 1 && pixels.width == run.tiles * kTileSide && run.tiles < count;
       ++run.tiles) {
    const Tile& tile = tiles[run.tiles];
    if (FirstPixel(tile) != pixels.first_pixel + pixels.width) break;
    pixels.width += CountAt(is_vertical_ ? tile.top : tile.left);
  }
  return run;
}

// A narrow tile takes less time to transform than to describe, so alike tiles share a description.
void LineTiling::TransformInput(const Tile* tiles, size_t count, const OutlierGuard& guard,
                                TilePoints points, Magnitudes* largest) const {
  for (size_t done = 0, alike; done < count; done += alike) {
    alike = CountAlike(tiles + done, count - done);
    TransformAlike(tiles + done, alike, guard, points, largest + done);
    points.data += alike * points.tile_stride;
  }
}

// Returns how many of these tiles, from the first on, differ from it only in their place.
size_t LineTiling::CountAlike(const Tile* tiles, size_t count) const {
  for (const ImageSlice& image : convolution.images) {
    if (image.upsampling > 1) return 1;
  }
  const Axis& x = convolution.window.x;
  const size_t reach = is_vertical_ ? 0 : (kTileSide - 1) * x.dilation;
  const Tile& first = tiles[0];
  if (first.left < x.whole.begin || first.left + reach >= x.whole.end) return 1;
  size_t alike = 1;
  for (; alike < count; ++alike) {
    const Tile& tile = tiles[alike];
    if (tile.batch != first.batch || tile.top != first.top || tile.left + reach >= x.whole.end)
      break;
  }
  return alike;
}

void LineTiling::TransformAlike(const Tile* tiles, size_t count, const OutlierGuard& guard,
                                TilePoints points, Magnitudes* largest) const {
  const Tile& tile = tiles[0];
  const size_t start = is_vertical_ ? tile.top : tile.left;
  const size_t beside = is_vertical_ ? tile.left : tile.top;
  const size_t length = (groups_ + 1) * kFilterSide;
  // These are the pixels of the patch that lie inside the image and in one of the tile's windows.
  Taps inside = {0, CountAt(start) + along_.kernel - 1};
  const auto is_padding = [&](size_t i) { return along_.Position(start, i) >= along_.input; };
  while (inside.count() && is_padding(inside.begin)) ++inside.begin;
  while (inside.count() && is_padding(inside.end - 1)) --inside.end;

  size_t distances[kMaxBlockTiles];
  for (size_t i = 0; i < count; ++i)
    distances[i] = (tiles[i].left - tile.left) * convolution.window.x.stride;
  LinePixels line;
  line.tiles = count;
  line.distances = distances;
  line.groups = groups_;
  // Every window holds one of the two middle pixels. If that is padding, the window also holds the
  // image's nearest pixel, unless the padding is wide enough for a whole window.
  const bool takes_nearest =
      inside.count() && std::max(along_.before, along_.after) < along_.Span();
  for (size_t i = 0; i < 2; ++i) {
    const size_t middle = (along_.kernel + 1) / 2 + i;
    line.middle[i] = takes_nearest ? std::clamp(middle, inside.begin, inside.end - 1) : middle;
  }
  for (size_t tap = lines_.begin; tap < lines_.end; ++tap) {
    const size_t other = other_.Position(beside, tap);
    const size_t end = other < other_.input ? inside.end : 0;
    size_t channel = 0;
    for (const ImageSlice& image : convolution.images) {
      std::fill_n(line.pixels, length, nullptr);
      for (size_t pixel = inside.begin; pixel < end; ++pixel) {
        const size_t own = along_.Position(start, pixel);
        line.pixels[pixel] =
            is_vertical_ ? image.At(tile.batch, own, other) : image.At(tile.batch, other, own);
      }
      line.pixel_stride = image.pixel_stride;
      line.channels = image.channels;
      guard.SetWeights(channel, line);
      const TilePoints own = {points.data + channel, points.tile_stride, points.point_stride};
      kernels.winograd_line_input(line, own, filters.channels, largest);
      channel += image.channels;
    }
    points.data += groups_ * filters.channels;
  }
}

void LineTiling::PrefetchInput(const Tile& tile) const {
  const size_t other = other_.Position(is_vertical_ ? tile.left : tile.top, lines_.end - 1);
  for (size_t pixel = 0; pixel < kTileSide && other < other_.input; ++pixel) {
    const size_t own =
        along_.Position(is_vertical_ ? tile.top : tile.left, along_.kernel - 1 + pixel);
    if (own >= along_.input) continue;
    for (const ImageSlice& image : convolution.images) {
      PrefetchBytes<2>(
          is_vertical_ ? image.At(tile.batch, own, other) : image.At(tile.batch, other, own),
          image.channels * sizeof(float));
    }
  }
}

void LineTiling::TransformFilters(size_t panel, size_t, size_t k, size_t count, float* points,
                                  size_t stride) const {
  for (size_t done = 0, channels; done < count; done += channels) {
    channels = std::min(count - done, filters.channels - (k + done) % filters.channels);
    const float* taps[kFilterSide];
    for (size_t tap = 0; tap < kFilterSide; ++tap) {
      const float* weights = TapAt(panel, k + done, tap);
      taps[tap] = weights ? weights : kNoWeights;
    }
    kernels.winograd_filters(taps, 0, channels * kPanelColumns, points + done * kPanelColumns,
                             stride);
  }
}

void LineTiling::TransformOutput(const float* sums, size_t stride, size_t columns, size_t tiles,
                                 float* pixels) const {
  kernels.winograd_line_output(sums, stride, columns, tiles, pixels);
}

const float* LineTiling::TapAt(size_t panel, size_t k, size_t tap) const {
  const size_t group = k / filters.channels, other = lines_.begin + group / groups_;
  const size_t own = group % groups_ * kFilterSide + tap, side = convolution.window.x.kernel;
  if (tap >= kFilterSide || own >= along_.kernel) return nullptr;
  const size_t index = is_vertical_ ? own * side + other : other * side + own;
  return filters.At(panel, index, k % filters.channels);
}

}  // namespace glufuse
